// Convolutions that write few channels, and channels-first depthwise ones, with the vectors along
// the image.

#include <cmath>
#include <memory>

#include "_activations/src/epilogue.h"
#include "_native/src/planes.h"

namespace jaxact::linear {
namespace {

using Lanes = Floats<kLanes>;

// Channels-first data is a batch of one-channel images, which take `filters` kernels in turn.
struct PlaneLayer {
  PlaneLayer(Attributes& attributes, bool transposed, Plan& plan)
      : filters(attributes.integer("filters")),
        groups(attributes.integer("groups")),
        in(attributes.integer("read_per_group")),
        out(attributes.integer("written_per_group")),
        channels(product({filters, groups, out})),
        planes(Geometry(attributes), transposed, product({groups, in}), groups * out, plan),
        weights(product({planes.taps, in, channels})),
        src(planes.buffers(planes.src, plan)),
        dst(planes.buffers(planes.dst, plan)) {
    require(planes.images % filters == 0, "the filters do not divide the images");
  }

  Index tasks() const { return planes.tasks(in * groups * out); }

  const Index filters, groups, in, out, channels;
  const Planes planes;
  const Index weights;  // They are [tap][channel read][channel written].
  const WorkerScratch<float> src, dst;
};

// `Guarded` keeps the padding out of the products, which only a weight that is not finite needs.
template <bool Guarded>
struct Convolve {
  static constexpr bool kIsSum = true;
  JAXACT_INLINE Lanes start() const { return splat<kLanes>(bias); }
  JAXACT_INLINE void add(Lanes& sum, Index input, Index offset, Index tap) const {
    const Lanes more = sum + load<kLanes>(x + input * buffer_size + offset) *
                                 kernel[(tap * inputs + input) * channels];
    sum = Guarded ? (load<kLanes>(inside + offset) != 0 ? more : sum) : more;
  }
  JAXACT_INLINE void finish(Lanes sum, Index offset) const {
    store(y + offset, epilogue ? epilogue.operator()<false>(sum, channel) : sum);
  }

  const float *x, *inside, *kernel;
  float bias;
  float* y;
  Index inputs, buffer_size, channel, channels;
  Epilogue epilogue;
};

bool all_finite(const float* values, Index count, Index stride) {
  bool finite = true;
  for (Index i = 0; i < count; ++i) finite &= std::isfinite(values[i * stride]);
  return finite;
}

template <class T>
void plan_conv(Attributes& attributes, Plan& plan) {
  const auto layer =
      std::make_shared<const PlaneLayer>(attributes, attributes.flag("transposed"), plan);
  const auto x = plan.operand<T>(layer->planes.src_elements());
  const auto kernel = plan.operand<float>(layer->weights);
  const EpiloguePlan epilogues(attributes, layer->channels, plan);
  const auto y = plan.result<T>(layer->planes.dst_elements());
  const auto inside = layer->planes.buffers(layer->planes.src, plan);

  plan.add_stage(layer->tasks(), [=](const Task& task) {
    const PlaneLayer& l = *layer;
    const Planes& planes = l.planes;
    const Epilogue epilogue = epilogues(task);
    const Range own = task.share(planes.tiles());
    for (Index i = own.start; i < own.stop; ++i) {
      const PlaneTile tile = planes.tile(i);
      planes.read(task, tile, task[x], 0.f, task[l.src]);
      for (Index c = 0; c < planes.dst.channels; ++c) {
        const Index channel = tile.image % l.filters * planes.dst.channels + c;
        auto fold = [&](auto guarded) {
          const Convolve<guarded> op{
              .x = task[l.src] + c / l.out * l.in * planes.buffer_size,
              .inside = task[inside],
              .kernel = task[kernel] + channel,
              .bias = epilogues.bias(task)[channel],
              .y = task[l.dst] + c * planes.buffer_size,
              .inputs = l.in,
              .buffer_size = planes.buffer_size,
              .channel = channel,
              .channels = l.channels,
              .epilogue = epilogue,
          };
          planes.fold(tile, op);
        };
        if (all_finite(task[kernel] + channel, planes.taps * l.in, l.channels)) {
          fold(std::false_type{});
        } else {
          planes.read_pixels(task, tile, nullptr, task[inside]);
          fold(std::true_type{});
        }
      }
      for (Index s = 0; s < planes.dst.buffers(); ++s) {
        epilogue.finish(task[l.dst] + s * planes.buffer_size, planes.span(tile));
      }
      planes.write(task, tile, task[l.dst], task[y]);
    }
  });
}

// Adds the products of one channel of x and one of dy over a tile to the sums of `K` taps.
template <int K>
void add_products(const float* x, const float* dy, const float* inside, Index count,
                  const Term* terms, double* sums, Index stride) {
  for (Index start = 0; start < count; start += kLongestRun * kLanes) {
    Lanes products[K] = {};
    for (Index i = start; i < std::min(count, start + kLongestRun * kLanes); i += kLanes) {
      const Lanes cotangent = load<kLanes>(dy + i);
      const auto counts = load<kLanes>(inside + i) != 0;
      unroll<K>([&](int k) JAXACT_INLINE {
        const Lanes more = products[k] + cotangent * load<kLanes>(x + terms[k].offset + i);
        products[k] = counts ? more : products[k];
      });
    }
    unroll<K>([&](int k) JAXACT_INLINE { sums[terms[k].tap * stride] += sum_lanes(products[k]); });
  }
}

template <class T>
void plan_kernel_gradient(Attributes& attributes, Plan& plan) {
  const auto layer = std::make_shared<const PlaneLayer>(attributes, false, plan);
  const auto x = plan.operand<T>(layer->planes.src_elements());
  const auto dy = plan.operand<T>(layer->planes.dst_elements());
  const auto gradient = plan.result<float>(layer->weights);
  const auto inside = plan.worker_scratch<float>(layer->planes.buffer_size);
  // A task takes some of the filters, and a share of the tiles that each of those meets.
  const Index tiles = layer->planes.tiles() / layer->filters;
  const Index parts = std::min(layer->filters, layer->tasks()), shares = layer->tasks() / parts;
  const auto partial = plan.shared_scratch<double>(product({shares, layer->weights}));

  plan.add_stage(parts * shares, [=](const Task& task) {
    const PlaneLayer& l = *layer;
    const Planes& planes = l.planes;
    const Index per_image = planes.tiles_per_image(), written = planes.dst.channels;
    const Range filters = split_range(l.filters, parts, task.index / shares);
    const Range own = split_range(tiles, shares, task.index % shares);
    LastPlace place;
    for (Index filter = filters.start; filter < filters.stop; ++filter) {
      double* sums = task[partial] + task.index % shares * l.weights + filter * written;
      for (Index row = 0; row < planes.taps * l.in; ++row) {
        std::fill_n(sums + row * l.channels, written, 0.0);
      }
      for (Index i = own.start; i < own.stop; ++i) {
        const PlaneTile tile =
            planes.tile((i / per_image * l.filters + filter) * per_image + i % per_image);
        planes.read(task, tile, task[x], 0.f, task[l.src]);
        planes.read_outputs(task, tile, task[dy] + tile.image * planes.dst.elements(), written, 0.f,
                            task[l.dst]);
        if (place.moves_to(tile)) {
          planes.read_outputs<float>(task, tile, nullptr, 1, 0.f, task[inside]);
        }
        for (Index c = 0; c < written; ++c) {
          for (Index input = 0; input < l.in; ++input) {
            for_each_tile<9, 5, 3, 1>(planes.taps, [&](auto taps, Index tap) {
              add_products<taps>(task[l.src] + (c / l.out * l.in + input) * planes.buffer_size,
                                 task[l.dst] + c * planes.buffer_size, task[inside],
                                 planes.span(tile), &planes.terms()[tap],
                                 sums + input * l.channels + c, l.in * l.channels);
            });
          }
        }
      }
    }
  });

  plan.add_stage(task_count(layer->weights, shares * layer->weights), [=](const Task& task) {
    const Range own = task.share(layer->weights);
    for (Index i = own.start; i < own.stop; ++i) {
      double total = 0;
      for (Index share = 0; share < shares; ++share)
        total += task[partial][share * layer->weights + i];
      task[gradient][i] = total;
    }
  });
}

const Kernel kConv("plane_conv", plan_by_type<plan_conv<float>, plan_conv<Bf16>>);
const Kernel kKernelGrad("plane_conv_kernel_grad",
                         plan_by_type<plan_kernel_gradient<float>, plan_kernel_gradient<Bf16>>);

}  // namespace
}  // namespace jaxact::linear
