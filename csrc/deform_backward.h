// The backward pass of deformable convolution.
//
// A sample can scatter its gradient anywhere in its image, so a task is a block of channels over
// whole images: it owns that part of the input's gradient, and needs no atomics. What several
// tasks add to is summed afterwards in a fixed order, so a run repeats bit for bit.
#pragma once

#include <numeric>

#include "deform_sampling.h"
#include "threads.h"

// Null where one is not needed.
struct Gradients {
  float *input, *offset, *weight, *mask;
};

// The gradient of the offset or the mask, [image][deformable group][plane][pixel]. A block that
// starts inside a deformable group writes its share of that group to a spare copy.
class SampleGradient {
 public:
  SampleGradient(const Deform& d, const std::vector<Block>& blocks, int64_t planes, float* result)
      : d_(d),
        blocks_(blocks),
        planes_(planes),
        group_(planes * d.taps * d.pixels),
        result_(result),
        spare_(result ? blocks.size() * d.batch * group_ : 0) {}

  void write(const Block& block, const Tile& tile, const Run& run, int64_t plane,
             const float* values) const {
    if (!result_) return;
    int64_t group_begin = run.deformable_group * d_.deformable_channels;
    float* group = group_begin < block.begin ? spare(block, tile.image)
                                             : in_result(run.deformable_group, tile.image);
    float* to = group + (run.tap * planes_ + plane) * d_.pixels + tile.first;
    bool is_first = run.channels.begin == std::max(group_begin, block.begin);
    if (is_first)
      std::copy_n(values, tile.count, to);
    else
      add(values, tile.count, to);
  }

  void add_spares(int64_t image) const {
    for (const Block& block : blocks_)
      if (result_ && block.begin % d_.deformable_channels)
        add(spare(block, image), group_, in_result(block.begin / d_.deformable_channels, image));
  }

 private:
  float* spare(const Block& block, int64_t image) const {
    return spare_ + ((&block - blocks_.data()) * d_.batch + image) * group_;
  }
  float* in_result(int64_t deformable_group, int64_t image) const {
    return result_ + (image * d_.deformable_groups + deformable_group) * group_;
  }

  const Deform& d_;
  const std::vector<Block>& blocks_;
  const int64_t planes_, group_;
  float* const result_;
  Buffer spare_;
};

// One thread's buffers, and its work on a task.
class BlockBackward {
 public:
  BlockBackward(const Deform& d, const std::vector<Block>& blocks, const float* grad,
                const Gradients& out, const SampleGradient& d_offset, const SampleGradient& d_mask)
      : d_(d),
        grad_(grad),
        out_(out),
        d_offset_(d_offset),
        d_mask_(d_mask),
        frame_(blocks[0].size() * d.frame_cells),
        d_frame_(out.input ? blocks[0].size() * d.frame_cells : 0),
        weights_(d.group_outputs * longest_row(blocks)),
        d_weights_(out.weight ? d.group_outputs * longest_row(blocks) : 0),
        columns_(kTilePixels * longest_row(blocks)),
        grad_tile_(d.group_outputs * kTilePixels) {}

  // Writes the block's part of `d_weight`, summed over these images only.
  void run(const Block& block, int64_t first_image, int64_t end_image, float* d_weight) {
    clear(weights_, d_.group_outputs * block.row);
    clear(columns_, kTilePixels * block.row);
    for_each_filter(block, [&](int64_t filter, int64_t row, int64_t channels) {
      transpose({d_.weight + filter, d_.taps}, {weights_ + row, channels}, channels, d_.taps);
    });
    if (d_weight) clear(d_weights_, d_.group_outputs * block.row);
    for (int64_t image = first_image; image < end_image; ++image) run_image(block, image);
    if (d_weight)
      for_each_filter(block, [&](int64_t filter, int64_t row, int64_t channels) {
        transpose({d_weights_ + row, channels}, {d_weight + filter, d_.taps}, d_.taps, channels);
      });
  }

 private:
  // Pairs each filter's place in the weight with its place in our [output][column] matrices.
  template <class Visit>
  void for_each_filter(const Block& block, Visit visit) const {
    for (const Piece& piece : block.pieces)
      for (int64_t o = 0; o < d_.group_outputs; ++o)
        visit(filter_index(d_, piece, o), o * block.row + piece.first_column, piece.size());
  }

  void run_image(const Block& block, int64_t image) {
    const int64_t size = block.size(), plane = d_.height * d_.width;
    frame_image(d_, image, block, frame_);
    if (out_.input) clear(d_frame_, size * d_.frame_cells);
    for (int64_t first = 0; first < d_.pixels; first += kTilePixels) {
      Tile tile(d_, image, first, kTilePixels);
      for (const Piece& piece : block.pieces) run_piece(block, piece, tile);
    }
    if (!out_.input) return;
    float* d_image = out_.input + (image * d_.channels + block.begin) * plane;
    for (int64_t y = 0; y < d_.height; ++y)
      transpose({d_frame_ + ((y + 1) * d_.frame_row + 1) * size, size},
                {d_image + y * d_.width, plane}, d_.width, size);
  }

  void run_piece(const Block& block, const Piece& piece, Tile& tile) {
    const int64_t outputs = d_.group_outputs, column = piece.first_column;
    const float* grad = grad_ + (tile.image * d_.outputs + piece.group * outputs) * d_.pixels;
    for (int64_t o = 0; o < outputs; ++o)
      std::copy_n(grad + o * d_.pixels + tile.first, tile.count, grad_tile_ + o * kTilePixels);

    if (out_.input || out_.offset || out_.mask) {
      multiply({grad_tile_, 1, kTilePixels}, {weights_ + column, block.row},
               {columns_ + column, block.row}, tile.count, piece.columns, outputs, false);
      for_each_run(d_, block, piece, tile, [&](const Run& run) {
        RunGradients sums = backward_of_run(run, tile, frame_, d_frame_, {columns_, block.row});
        d_offset_.write(block, tile, run, 0, sums.y);
        d_offset_.write(block, tile, run, 1, sums.x);
        d_mask_.write(block, tile, run, 0, sums.mask);
      });
    } else {
      sample_piece(d_, block, piece, tile, frame_, columns_);
    }
    if (out_.weight)
      multiply({grad_tile_, kTilePixels, 1}, {columns_ + column, block.row},
               {d_weights_ + column, block.row}, outputs, piece.columns, tile.count, true);
  }

  const Deform& d_;
  const float* const grad_;
  const Gradients out_;
  const SampleGradient &d_offset_, &d_mask_;
  Buffer frame_, d_frame_, weights_, d_weights_, columns_, grad_tile_;
};

inline void deform_backward(const ampmigrate_threads& threads, const Deform& d, const float* grad,
                            const Gradients& out) {
  int64_t block_channels = kBlockChannels;
  while (block_channels > 16 && d.batch * ceil_div(d.channels, block_channels) < threads.count)
    block_channels /= 2;
  const std::vector<Block> blocks = blocks_of(d, block_channels);
  const int64_t block_count = blocks.size();
  // The fewest slices of the batch that keep all threads equally busy: each has its own d_weight.
  const int64_t slices = std::min(d.batch, threads.count / std::gcd(threads.count, block_count));
  const int64_t weight_size = out.weight ? d.outputs * d.group_channels * d.taps : 0;
  Buffer spare_weights((slices - 1) * weight_size);
  const SampleGradient d_offset(d, blocks, 2, out.offset), d_mask(d, blocks, 1, out.mask);
  if (out.input) prefer_huge_pages(out.input, d.batch * d.channels * d.height * d.width);

  share(threads, slices * block_count, [&](Tasks& tasks) {
    BlockBackward worker(d, blocks, grad, out, d_offset, d_mask);
    for (int64_t task; tasks.take(task);) {
      int64_t slice = task / block_count;
      worker.run(blocks[task % block_count], slice * d.batch / slices,
                 (slice + 1) * d.batch / slices,
                 slice ? spare_weights + (slice - 1) * weight_size : out.weight);
    }
  });
  for_each_task(threads, d.batch + 1, [&](int64_t image) {
    if (image < d.batch) return d_offset.add_spares(image), d_mask.add_spares(image);
    for (int64_t slice = 1; slice < slices; ++slice)
      add(spare_weights + (slice - 1) * weight_size, weight_size, out.weight);
  });
}
