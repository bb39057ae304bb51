// A depthwise convolution, with a pointwise one before it that expands the channels, one after it
// that projects them, or both. The wide arrays in between never leave the cache: they are made for
// one patch of the image and one slice of the channels at a time.
//
// Without a projection, it may also give the sums of each image's channels.

#include <memory>
#include <optional>

#include "_native/src/sums.h"
#include "patches.h"
#include "separable_layers.h"

namespace jaxact::linear {
namespace {

// A slice of a patch's inputs stays in the L2 cache, and a strip of its outputs in the L1 cache.
// Strips are cut in units that make whole tiles.
constexpr Index kPatchFloats = kL2Floats / 2, kStripUnit = 24, kStripPixels = 5 * kStripUnit;

// The channels that a call reads, filters and writes.
struct Channels {
  explicit Channels(Attributes& attributes)
      : expands(attributes.flag("expands")),
        projects(attributes.flag("projects")),
        middle(attributes.integer("channels")),
        read(expands ? attributes.integer("read") : middle),
        written(projects ? attributes.integer("written") : middle) {
    // Four of the widest vectors, or three if a pair of threads then finishes sooner.
    const Index wide = kMostColumns, narrow = wide - kMostLanes;
    const bool is_narrow = round_up(middle, 2 * narrow) < round_up(middle, 2 * wide);
    pitch = middle <= wide ? round_up(middle, kMostLanes) : is_narrow ? narrow : wide;
    slices = ceil_div(middle, pitch);
  }

  Range slice(Index i) const { return {i * pitch, std::min(middle, (i + 1) * pitch)}; }

  bool expands, projects;
  Index middle, read, written;
  Index pitch, slices;  // The width of a slice, and their number.
};

class Separable {
 public:
  Separable(Attributes& attributes, const Geometry& g, Plan& plan)
      : channels(attributes),
        pixels(product({g.batch, g.outputs[1], g.outputs[2]})),
        reads_in_place_(!channels.expands && channels.middle % kMostLanes == 0 && is_pointwise(g)),
        // Such a patch shares no inputs with its neighbours, so it may be small.
        patches(g, reads_in_place_ ? 2 * kStripPixels : kPatchFloats / channels.pitch),
        places_(patches, plan),
        x_(plan.operand<float>(product({g.batch, g.inputs[1], g.inputs[2], channels.read}))) {
    if (channels.expands) {
      expand_.emplace(attributes.section("expand_"), channels.read, channels.middle, plan);
    }
    depthwise_.emplace(attributes.section("depthwise_"), g.window[1] * g.window[2], channels.middle,
                       plan);
    if (channels.projects) {
      project_.emplace(attributes.section("project_"), channels.middle, channels.written, plan,
                       pixels);
    }
    y = plan.result<float>(product({pixels, channels.written}));
    const Index pitch = channels.pitch,
                deepest = channels.expands ? std::max(channels.read, pitch) : pitch;
    inputs_ = plan.worker_scratch<float>(patches.most_inputs() * pitch);
    strip_ = plan.worker_scratch<float>(kStripPixels * pitch);
    filters_ = plan.worker_scratch<float>(Filters::scratch_rows(*depthwise_) * pitch);
    packed_ = plan.worker_scratch<float>(product({deepest, kMostColumns}));
  }

  // Where a patch's filtered channels go. By default they are projected at once.
  struct Targets {
    float* middle = nullptr;
    double* sums = nullptr;  // Of the patch, if they are wanted too.
  };

  // Computes some slices of a patch.
  void compute(const Task& task, Index index, Range slices, Targets to) const {
    const ImagePatch patch = patches[index];
    const Pitches pitches{channels.read, channels.pitch,
                          to.middle ? channels.middle : channels.written};
    const Places places = places_.locate(task, patches, patch, pitches);
    if (!reads_in_place_) places.clear_padding(task[inputs_]);
    for (Index i = slices.start; i < slices.stop; ++i) {
      const Range slice = channels.slice(i), next = channels.slice((i + 1) % channels.slices);
      // Each product fetches the weights of the next.
      Stream stream = to.middle ? first_weights(task, next) : projection(task, slice);
      if (!reads_in_place_) fill_inputs(task, places, patch.x.inputs.size(), slice, stream);
      stream = first_weights(task, next);
      filter(task, places, slice, to, stream);
    }
  }

  // Projects some pixels of `middle`, which has all slices.
  void project_all(const Task& task, const float* middle, Range own, Range columns) const {
    for (Index i = 0; i < channels.slices; ++i) {
      const Range slice = channels.slice(i), next = channels.slice((i + 1) % channels.slices);
      Stream stream(project_->matrix(task), {columns, next});
      const Product rows{
          .a = middle + own.start * channels.middle + slice.start,
          .sources = {channels.middle},
          .rows = own.size(),
          .targets = {channels.written},
          .next_panels = &stream,
      };
      project(task, rows, own.start * channels.written, {columns, slice});
    }
  }

  // In units of a memory-bound kernel's work on one value.
  Index work() const {
    constexpr Index kProductsPerValue = 16;
    // With a stride, several inputs are expanded for each output.
    const Index inputs = patches.most_inputs() / patches.most_outputs();
    const Index terms = (expand_ ? inputs * channels.read : 0) + depthwise_->terms +
                        (project_ ? channels.written : 0);
    return product({pixels, channels.middle, 1 + terms / kProductsPerValue});
  }

  // A patch of fewer outputs would not repay reading all the weights, and its neighbours' inputs.
  Index least_patch_pixels() const { return reads_in_place_ ? 2 * kRows : 4 * kStripUnit; }

  const Channels channels;
  const Index pixels;

 private:
  const bool reads_in_place_;

 public:
  ImagePatches patches;
  Result<float> y;

 private:
  static bool is_pointwise(const Geometry& g) {
    auto along = [&](int i) {
      return g.window[i] == 1 && g.stride[i] == 1 && g.low_padding[i] == 0 &&
             g.inputs[i] == g.outputs[i];
    };
    return along(1) && along(2);
  }

  // Writes a slice of the depthwise layer's inputs, whose rows are so wide.
  void fill_inputs(const Task& task, const Places& places, Index width, Range slice,
                   Stream& stream) const {
    float* buffer = task[inputs_];
    const Index count = places.in_x.size();
    if (!expand_) {
      for (Index p = 0; p < count; ++p) {
        copy_columns(task[x_] + places.in_x[p] + slice.start, slice.size(),
                     buffer + places.in_buffer[p]);
      }
      return;
    }
    const Product rows{
        .a = task[x_],
        .sources = {.table = places.in_x.begin()},
        .rows = count,
        .c = buffer,
        .targets = {.table = places.in_buffer.begin()},
        .next_panels = &stream,
        .epilogue = expand_->epilogues(task),
    };
    multiply_pointwise(task, *expand_, {slice, {0, channels.read}}, rows, task[packed_]);
    for (Index p = 0; p < count; p += width) {
      rows.epilogue.finish(buffer + places.in_buffer[p], width * channels.pitch);
    }
  }

  // Computes a slice of the depthwise layer's outputs, and passes them on strip by strip.
  void filter(const Task& task, const Places& places, Range slice, Targets to,
              Stream& stream) const {
    const Index pitch = channels.pitch, total = places.in_y.size();
    // A last slice that is narrower would otherwise read past the end of x.
    const Index width = reads_in_place_ ? slice.size() : pitch;
    const Filters filters(task, *depthwise_, slice, width, places.taps, task[filters_]);
    const Index units = ceil_div(total, kStripUnit), strips = ceil_div(total, kStripPixels);
    float* strip = task[strip_];
    for (Index s = 0; s < strips; ++s) {
      const Range own = split_range(units, strips, s);
      const Index first = own.start * kStripUnit;
      const Index count = std::min(total, own.stop * kStripUnit) - first;
      const Index* targets = &places.in_y[first];
      if (reads_in_place_) {
        const Index next = slice.stop < channels.middle ? slice.stop : total * channels.middle;
        const Index* sources = &places.in_x[first];
        filters.apply({task[x_] + slice.start, sources}, count, strip, {task[x_] + next, sources});
      } else {
        filters.apply({task[inputs_], &places.windows[first]}, count, strip,
                      {to.middle ? to.middle + slice.start : nullptr, targets});
      }
      if (to.sums) add_columns(strip, count, width, to.sums + slice.start);
      for (Index p = 0; to.middle && p < count; ++p) {
        copy_columns(strip + p * width, slice.size(), to.middle + targets[p] + slice.start);
      }
      if (to.middle) continue;
      const Product rows{
          .a = strip,
          .sources = {width},
          .rows = count,
          .targets = {.table = targets},
          .next_panels = &stream,
      };
      project(task, rows, 0, {{0, channels.written}, slice});
    }
  }

  static void add_columns(const float* rows, Index count, Index width, double* sums) {
    for (Index c = 0; c < width; c += kLanes) {
      auto total = bit_cast<Doubles<kLanes>>(load<kLanes>(sums + c));
      for (Index first = 0; first < count; first += kBurst) {
        Lanes burst{};
        for (Index p = first; p < std::min(count, first + kBurst); ++p)
          burst += load<kLanes>(rows + p * width + c);
        total += Doubles<kLanes>::from(burst);
      }
      store(sums + c, total);
    }
  }

  // Adds the products of some rows and a patch of the weights to y, from element `start` on.
  void project(const Task& task, Product rows, Index start, const Patch& patch) const {
    rows.c = task[y] + start + patch.lines.start;
    rows.epilogue = project_->epilogues(task).at(start);
    multiply_pointwise(task, *project_, patch, rows, task[packed_]);
    if (patch.terms.stop < channels.middle || !rows.epilogue.curve) return;
    for (Index p = 0; p < rows.rows; ++p)
      rows.epilogue.finish(rows.c + rows.targets[p], patch.lines.size());
  }

  Stream projection(const Task& task, Range slice) const {
    return {project_->matrix(task), {{0, channels.written}, slice}};
  }
  // Those of a slice's first product.
  Stream first_weights(const Task& task, Range slice) const {
    if (!expand_ && project_) return projection(task, slice);
    const Weights& layer = expand_ ? *expand_ : *depthwise_;
    return {layer.matrix(task), {slice, {0, layer.terms}}};
  }

  const PlacesPlan places_;
  const Operand<float> x_;
  std::optional<Weights> expand_, depthwise_, project_;
  WorkerScratch<float> inputs_, strip_, filters_, packed_;
};

using SharedSeparable = std::shared_ptr<const Separable>;

// Adds a stage whose tasks share out both the patches and the slices. `targets(task, patch,
// slices)` says where their results go.
template <class TargetsOf>
void filter_slices(SharedSeparable block, Plan& plan, TargetsOf targets) {
  const Index slices = block->channels.slices, items = product({block->patches.count(), slices});
  plan.add_stage(even_task_count(items, block->work(), plan.threads), [=](const Task& task) {
    const Range own = task.share(items);
    for (Index i = own.start / slices; i * slices < own.stop; ++i) {
      const Range part{std::max<Index>(own.start - i * slices, 0),
                       std::min(own.stop - i * slices, slices)};
      block->compute(task, i, part, targets(task, i, part));
    }
  });
}

void filter_and_sum(SharedSeparable block, Plan& plan) {
  const Channels& channels = block->channels;
  const Index images = block->patches.batch, per_image = block->patches.count() / images;
  const Index width = channels.middle, pitch = channels.slices * channels.pitch;
  const auto sums = plan.result<float>(product({images, width}));
  const auto parts = plan.shared_scratch<double>(product({images, per_image, pitch}));
  filter_slices(block, plan, [=](const Task& task, Index patch, Range slices) {
    double* own = task[parts] + patch * pitch;
    std::fill(own + slices.start * block->channels.pitch, own + slices.stop * block->channels.pitch,
              0.0);
    return Separable::Targets{task[block->y], own};
  });
  plan.add_stage(task_count(images, images * per_image * width), [=](const Task& task) {
    const Range own = task.share(images);
    for (Index n = own.start; n < own.stop; ++n) {
      double* first = task[parts] + n * per_image * pitch;
      for (Index i = 1; i < per_image; ++i) {
        for (Index c = 0; c < width; ++c) first[c] += first[i * pitch + c];
      }
      std::copy_n(first, width, task[sums] + n * width);
    }
  });
}

// For too few pixels to give each thread a patch. The sums keep their order.
void filter_then_project(SharedSeparable block, Index threads, Plan& plan) {
  const Index written = block->channels.written;
  const auto middle = plan.shared_scratch<float>(product({block->pixels, block->channels.middle}));
  filter_slices(block, plan,
                [=](const Task& task, Index, Range) { return Separable::Targets{task[middle]}; });
  // Tasks that share out the columns read fewer weights, but each needs enough for a tile.
  const Index vectors = ceil_div(written, kMostLanes);
  const Index parts = std::clamp<Index>(vectors / 3, 1, threads);
  const Index shares = std::clamp<Index>(block->pixels / kStripUnit, 1, threads / parts);
  plan.add_stage(shares * parts, [=](const Task& task) {
    const Range own = split_range(vectors, parts, task.index / shares);
    block->project_all(task, task[middle], split_range(block->pixels, shares, task.index % shares),
                       {own.start * kMostLanes, std::min(written, own.stop * kMostLanes)});
  });
}

void plan_separable(Attributes& attributes, Plan& plan) {
  const auto block = std::make_shared<Separable>(attributes, Geometry(attributes), plan);
  if (!block->channels.projects) {
    if (attributes.flag("sums")) return filter_and_sum(block, plan);
    return filter_slices(block, plan, [=](const Task& task, Index, Range) {
      return Separable::Targets{task[block->y]};
    });
  }
  const Index threads = task_count(plan.threads, block->work());
  if (!block->patches.cut_for(threads, block->least_patch_pixels()))
    return filter_then_project(block, threads, plan);
  const Index patches = block->patches.count();
  plan.add_stage(even_task_count(patches, block->work(), threads), [=](const Task& task) {
    const Range own = task.share(patches);
    for (Index i = own.start; i < own.stop; ++i)
      block->compute(task, i, {0, block->channels.slices}, {});
  });
}

const Kernel kSeparable("separable", plan_separable);

}  // namespace
}  // namespace jaxact::linear
