// What a kernel does to its outputs before they leave the cache: a scale and a shift per channel,
// in some kernels a residual, and then an activation.
#pragma once

#include "elementwise.h"

namespace jaxact {

struct Epilogue {
  // The part that is cheap enough to do in registers. `Across` says that the lanes are channels.
  template <bool Across = true, class V>
  JAXACT_INLINE V operator()(V value, Index channel) const {
    constexpr int N = sizeof(V) / sizeof(float);
    if constexpr (Across) {
      return clamp(value * load<N>(scale + channel) + load<N>(shift + channel));
    } else {
      return clamp(value * scale[channel] + shift[channel]);
    }
  }

  // Keeps a NaN.
  template <class V>
  JAXACT_INLINE V clamp(V value) const {
    constexpr int N = sizeof(V) / sizeof(float);
    const V least = splat<N>(low), most = splat<N>(high);
    value = least > value ? least : value;
    return most < value ? most : value;
  }

  // The rest, for outputs that have been stored.
  void finish(float* values, Index count) const {
    if (curve) apply(curve, values, values, values, count);
  }

  // The same, for channels that count from `first`.
  Epilogue from(Index first) const {
    return scale ? Epilogue{scale + first, shift + first, at(first).residual, low, high, curve}
                 : *this;
  }

  // The same, for outputs that count from element `first` of the result.
  Epilogue at(Index first) const {
    return {scale, shift, residual ? residual + first : nullptr, low, high, curve};
  }

  // All of it but the curve, for one output.
  float of_one(float value, Index channel, Index element) const {
    value = value * scale[channel] + shift[channel];
    return clamp(splat<1>(residual ? value + residual[element] : value))[0];
  }

  explicit operator bool() const { return scale; }

  const float *scale = nullptr, *shift = nullptr;
  const float* residual = nullptr;  // Laid out like the result.
  float low = -kInfinity, high = kInfinity;
  Loop* curve = nullptr;
};

// An epilogue without a scale and a shift.
inline Epilogue read_activation(Attributes& attributes) {
  Epilogue epilogue;
  epilogue.low = attributes.real("low");
  epilogue.high = attributes.real("high");
  const Index curve = attributes.integer("curve", 0);
  epilogue.curve = value_loop(curve);
  require(epilogue.curve || curve == 0, "there is no such activation");
  return epilogue;
}

// An operand with a number for each channel, or else a constant. XLA would fill an array with that
// by an operation of its own, and might wake a thread for it.
class ChannelVector {
 public:
  enum Neutral { kZero, kOne, kMinusZero };
  // epilogue.py leaves out no longer vector.
  static constexpr Index kLongestConstant = 4096;

  ChannelVector() = default;
  // The attribute `name` says whether it is given.
  ChannelVector(Attributes& attributes, std::string_view name, Neutral neutral, Index channels,
                Plan& plan) {
    static const std::vector<float> constants[] = {std::vector<float>(kLongestConstant, 0.f),
                                                   std::vector<float>(kLongestConstant, 1.f),
                                                   std::vector<float>(kLongestConstant, -0.f)};
    if (attributes.flag(name)) {
      operand_ = plan.operand<float>(channels);
    } else {
      require(channels <= kLongestConstant, "so many channels need all their vectors");
      constant_ = constants[neutral].data();
    }
  }

  const float* operator()(const Task& task) const { return constant_ ? constant_ : task[operand_]; }

 private:
  Operand<float> operand_{};
  const float* constant_ = nullptr;
};

// Reads the attributes of a kernel's bias and epilogue, and declares the operands that are given.
class EpiloguePlan {
 public:
  // Only a kernel that can add a residual gives its result's pixels.
  EpiloguePlan(Attributes& attributes, Index channels, Plan& plan, Index pixels = 0)
      : bias(attributes, "bias", ChannelVector::kZero, channels, plan),
        present_(attributes.flag("epilogue")) {
    if (!present_) return;
    scale_ = {attributes, "scale", ChannelVector::kOne, channels, plan};
    // Unlike 0, adding -0 changes no value.
    shift_ = {attributes, "shift", ChannelVector::kMinusZero, channels, plan};
    has_residual_ = pixels > 0 && attributes.flag("residual");
    if (has_residual_) residual_ = plan.operand<float>(product({pixels, channels}));
    constants_ = read_activation(attributes);
  }

  bool has_curve() const { return constants_.curve; }

  Epilogue operator()(const Task& task) const {
    Epilogue epilogue = constants_;
    if (present_) {
      epilogue.scale = scale_(task);
      epilogue.shift = shift_(task);
    }
    if (has_residual_) epilogue.residual = task[residual_];
    return epilogue;
  }

  ChannelVector bias;

 private:
  bool present_, has_residual_ = false;
  ChannelVector scale_, shift_;
  Operand<float> residual_{};
  Epilogue constants_;
};

}  // namespace jaxact
