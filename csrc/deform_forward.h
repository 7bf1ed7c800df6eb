// The forward pass of deformable convolution. A task is one tile of one image.
#pragma once

#include "deform_sampling.h"
#include "threads.h"

// Writes a block's weights as [column][output of the column's group].
inline void pack_weights_by_column(const Deform& d, const Block& block, Rows<float> packed) {
  clear(packed.data + block.begin * d.taps * packed.row, block.size() * d.taps * packed.row);
  for (const Piece& piece : block.pieces)
    for (int64_t c = 0; c < piece.size(); ++c)
      transpose({d.weight + filter_index(d, piece, 0) + c * d.taps, d.group_channels * d.taps},
                {packed.data + (piece.begin * d.taps + c) * packed.row, piece.size() * packed.row},
                d.group_outputs, d.taps);
}

// Moves one group's sums, [pixel][output], to their place in the output.
inline void write_group(const Deform& d, const Tile& tile, int64_t group, Rows<float> sums,
                        const float* bias, float* output) {
  int64_t first = group * d.group_outputs;
  if (bias)
    for (int64_t p = 0; p < tile.count; ++p)
      add(bias + first, d.group_outputs, sums.data + p * sums.row);
  float* to = output + (tile.image * d.outputs + first) * d.pixels + tile.first;
  // In strips, since the output's planes tend to share a cache set.
  for (int64_t o = 0; o < d.group_outputs; o += 4)
    transpose({sums.data + o, sums.row}, {to + o * d.pixels, d.pixels}, tile.count,
              std::min<int64_t>(4, d.group_outputs - o));
}

inline void deform_forward(const ampmigrate_threads& threads, const Deform& d, const float* bias,
                           float* output) {
  const std::vector<Block> blocks = blocks_of(d, kBlockChannels);
  const int64_t block_count = blocks.size(), output_row = row_stride(d.group_outputs);
  Buffer frames(d.batch * d.channels * d.frame_cells), weights(d.channels * d.taps * output_row);
  auto frame_of = [&](int64_t image, const Block& block) {
    return frames + (image * d.channels + block.begin) * d.frame_cells;
  };
  prefer_huge_pages(output, d.batch * d.outputs * d.pixels);
  for_each_task(threads, (d.batch + 1) * block_count, [&](int64_t task) {
    const Block& block = blocks[task % block_count];
    int64_t image = task / block_count;
    if (image < d.batch)
      frame_image(d, image, block, frame_of(image, block));
    else
      pack_weights_by_column(d, block, {weights, output_row});
  });

  int64_t length = kTilePixels;
  while (length > 4 * kProductRows && d.batch * ceil_div(d.pixels, length) < threads.count)
    length /= 2;
  const int64_t tiles = ceil_div(d.pixels, length);
  share(threads, d.batch * tiles, [&](Tasks& tasks) {
    Buffer columns(length * longest_row(blocks)), sums(length * output_row);
    for (int64_t task; tasks.take(task);) {
      Tile tile(d, task / tiles, task % tiles * length, length);
      for (const Block& block : blocks)
        for (const Piece& piece : block.pieces) {
          sample_piece(d, block, piece, tile, frame_of(tile.image, block), columns);
          multiply({columns + piece.first_column, block.row, 1},
                   {weights + piece.begin * d.taps * output_row, output_row}, {sums, output_row},
                   tile.count, d.group_outputs, piece.columns, piece.begin % d.group_channels != 0);
          if (piece.end % d.group_channels == 0)
            write_group(d, tile, piece.group, {sums, output_row}, bias, output);
        }
    }
  });
}
