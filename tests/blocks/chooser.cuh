// The kernel's side of the block in test_indexer.py.
#include "indexer.cuh"
#include "residual.cuh"

namespace monolane {

struct ChooserSpec {
  BlockSpec block;
  Projection in;  // the queries, the heads' weights, the compressor's inputs
  Projection out;
  IndexerSpec indexer;
};

template <ChooserSpec S>
struct Chooser {
  using Index = Indexer<S.indexer>;
  static constexpr long long BYTES = S.block.bytes;
  static constexpr int QUERIES = S.indexer.heads * S.indexer.keys.entries.dim;

  union Scratch {
    Products products;
    typename Index::Scratch indexer;
  };

  struct Mail : CommonMail {
    alignas(128) u64 in[COLUMNS][S.in.rows / 2];
    VectorBox<S.out.columns> zeros;
    typename Index::Mail indexer;
  };

  template <class Reader>
  static DEVICE bool stream(Reader& reader, const u8* weights) {
    Tiling<S.in>::stream(reader, weights);
    if (!reader.await_pass()) return false;
    if constexpr (Reader::COPIES) {
      Index::stream(reader);
      Index::Keys::next_layer(reader.memory);
    }
    Tiling<S.out>::stream(reader, weights);
    return true;
  }

  template <int WIDTH>
  static DEVICE void run(Consumer& self, const u8* weights) {
    Mail& mail = self.mail<Mail>();
    auto& room = scratch<Scratch>().indexer;
    ++self.round;
    read_residual<S.in, WIDTH, S.block.shard_sum>(self, Phase::QKV, weights, [&](Output output) {
      const u32 pair = output.pair();
      if (output.sends()) send(&mail.in[output.column][output.row / 2], pair, self.round);
    });
    const auto from = [&](int row) { return [&mail, row](int column) { return mail.in[column] + row / 2; }; };
    Index::Keys::template run<WIDTH>(self, weights, 0, from(QUERIES + S.indexer.heads), mail.indexer.fresh,
                                     room.compressing);
    Index::template choose<WIDTH>(self, weights, from(0), from(QUERIES), mail.indexer, room);
    Index::Keys::next_layer(self.memory);

    if (sm_index() == 0 && self.warp < WIDTH && self.is_live<WIDTH>(self.warp)) {
      const bool chooses = Index::chooses(column_at<WIDTH>(self.launch, self.warp).position);
      Pack<u32, 2> pair[1];
      receive(Wait::CANDIDATES, self.round, pair,
              [&](int) { return Poll{chooses, Index::chosen(mail.indexer, self.warp)}; });
      if (2 * self.lane < S.out.columns) send<WIDTH>(mail.zeros, self.warp, 2 * self.lane, 0, self.round);
    }
    Matvec<S.out, WIDTH>::run(self, Phase::OUT, weights, mail.zeros, self.round, [&](Output output) {
      add_to_residual<WIDTH, S.block.shard_sum>(self, Phase::OUT, output);
    });
  }
};

}  // namespace monolane
