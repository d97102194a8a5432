#include <gmock/gmock.h>

#include <numeric>

#include "tests/support/devices.h"
#include "tests/support/errors.h"
#include "tests/support/scratch.h"
#include "weft/train/checkpoint/checkpointer.h"
#include "weft/train/checkpoint/piece_index.h"
#include "weft/train/io/json.h"

namespace weft::testing {

using namespace detail;

namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

WEFT_DEVICE_SUITE(Checkpoints);

std::vector<float> counting_from(float first, const Shape& shape) {
  std::vector<float> values(product(shape));
  std::iota(values.begin(), values.end(), first);
  return values;
}

DTensor counting_tensor(const DeviceMesh& mesh, const Shape& shape, float first,
                        const std::vector<Placement>& placements, DType dtype = DType::f32) {
  return distribute_tensor(Tensor::from_values(mesh.device(), shape, counting_from(first, shape), dtype), mesh,
                           placements);
}

/// Saves the weight [step, step + 1] at each of `steps`, on two ranks.
void save_steps(const std::string& folder, const std::vector<int64_t>& steps, int keep = 2) {
  launch({{"dp", 2}}, {.device = DeviceKind::cpu}, [&](const DeviceMesh& mesh) {
    Checkpointer checkpoints(mesh, folder, {.keep = keep});
    for (const int64_t step : steps) {
      checkpoints.save(step, {{"w", counting_tensor(mesh, {2}, static_cast<float>(step), {Shard{0}})}});
    }
    checkpoints.wait();
  });
}

void replace_in_file(const std::string& path, const std::string& from, const std::string& to) {
  std::string text = contents_of(path);
  write_file(path, text.replace(text.rfind(from), from.size(), to));
}

TEST_P(Checkpoints, AnyLayoutLoadsWhatAnyOtherSaved) {
  const Scratch scratch;
  const auto make_state = [](const DeviceMesh& mesh, float first, const std::vector<Placement>& placements) {
    return StateDict{{"matrix", counting_tensor(mesh, {5, 3}, first, placements)},
                     {"cube", counting_tensor(mesh, {1, 4, 3}, first, placements, DType::bf16)},
                     {"scalar", counting_tensor(mesh, {}, first, {Replicate{}, Replicate{}})}};
  };
  const std::vector<std::vector<Placement>> layouts{
      {Shard{0}, Shard{1}}, {Shard{0}, Shard{0}}, {Replicate{}, Shard{1}}};
  for (int step = 0; step < 3; ++step) {
    on_mesh({{"a", 2}, {"b", 2}}, [&](const DeviceMesh& mesh) {
      Checkpointer checkpoints(mesh, scratch.path(), {.attachments = {{"notes.txt", "hello"}}});
      checkpoints.save(step, make_state(mesh, 1, layouts[step]), {{"key", "\"quoted\"\n"}});
      checkpoints.wait();
    });
    on_mesh({{"x", 1}, {"y", 3}}, [&](const DeviceMesh& mesh) {
      const Checkpoint saved = Checkpointer(mesh, scratch.path()).latest().value();
      EXPECT_EQ(saved.step(), step);
      EXPECT_EQ(saved.attribute("key"), "\"quoted\"\n");
      EXPECT_EQ(saved.attachments().at("notes.txt"), "hello");
      const StateDict state = make_state(mesh, 100, layouts[(step + 1) % 3]);
      load_state(saved.tensors(), state);
      for (const auto& [name, tensor] : state)
        EXPECT_EQ(tensor.full_tensor().values(), counting_from(1, tensor.shape()));
      EXPECT_TRUE(fails_with({"\"matrix\"", "[5, 3]", "[3, 5]"}, [&] {
        load_state(saved.tensors(), {{"matrix", counting_tensor(mesh, {3, 5}, 0, layouts[0])}});
      }));
    });
  }
}

TEST_P(Checkpoints, ABackgroundSaveKeepsTheValuesOfItsMoment) {
  const Scratch scratch;
  on_mesh({{"dp", 1}}, [&](const DeviceMesh& mesh) {
    const DTensor weight = counting_tensor(mesh, {1}, 1, {Replicate{}});
    Checkpointer checkpoints(mesh, scratch.path());
    checkpoints.save(0, {{"w", weight}});
    weight.to_local().set_values(std::vector{2.0F});
    load_state(checkpoints.latest()->tensors(), {{"w", weight}});
    EXPECT_EQ(weight.item(), 1);
  });
}

TEST_P(Checkpoints, SavingAndGatheringNeedLittleBeyondARanksOwnShards) {
  constexpr int64_t kMebibyte = 1 << 20, kTensors = 64;
  const Scratch scratch;
  on_mesh({{"dp", 4}}, [&](const DeviceMesh& mesh) {
    StateDict state;
    for (int index = 0; index < kTensors; ++index) {
      state[std::to_string(index)] =
          DTensor::from_local(Tensor::zeros(mesh.device(), {128, 512}, DType::f32), mesh, {Shard{0}}, Shape{512, 512});
    }
    const size_t before = mesh.device().peak_bytes();
    Checkpointer checkpoints(mesh, scratch.path());
    checkpoints.save(0, state);
    checkpoints.wait();
    // A rank's file is the copy that it held in memory.
    EXPECT_LT(MappedFile(scratch / fmt::format("step-00000000/rank-{:05}.safetensors", mesh.rank())).size(),
              kTensors * kMebibyte / 4 + kMebibyte);

    int64_t seen = 0;
    stream_to_first_rank(state, DType::f32, [&](const std::string&, const Region& part, const std::byte*) {
      seen += product(shape_of(part));
    });
    EXPECT_EQ(seen * 4, mesh.rank() == 0 ? kTensors * kMebibyte : 0);
    EXPECT_LE(mesh.device().peak_bytes() - before, static_cast<size_t>(kMebibyte));
  });
}

TEST(CheckpointIndex, ARankOpensOnlyTheShardsThatItReads) {
  const Scratch scratch;
  launch({{"dp", 8}}, {.device = DeviceKind::cpu}, [&](const DeviceMesh& mesh) {
    StateDict state;
    for (int layer = 0; layer < 20; ++layer) state[std::to_string(layer)] = counting_tensor(mesh, {16}, 0, {Shard{0}});
    Checkpointer checkpoints(mesh, scratch.path());
    checkpoints.save(0, state);
    checkpoints.wait();
  });
  const std::string folder = scratch / checkpoint_name(0);
  EXPECT_LT(MappedFile(folder + "/rank-index.json").size(), 20 * 8 * 5) << "tensors that are cut alike share a list";
  for (const int rank : {0, 1, 2, 3, 6, 7}) remove_path(fmt::format("{}/rank-{:05}.safetensors", folder, rank));

  const TensorStore store = Checkpoint(folder).tensors();
  store.require({"13", {16}});
  std::vector<float> values(3);
  store.read("13", {{9, 12}}, reinterpret_cast<std::byte*>(values.data()), DType::f32);
  EXPECT_THAT(values, ElementsAre(9, 10, 11));
  EXPECT_TRUE(fails_with({"rank-00000.safetensors"}, [&] { store.fingerprint({"13"}); }));
}

TEST(CheckpointIndex, ADamagedOneLosesNothingAndNorDoesPruningWhatIsOpen) {
  const Scratch scratch;
  save_steps(scratch.path(), {7});
  replace_in_file(scratch / "step-00000007/rank-index.json", R"("shard":1)", R"("shard":0)");
  const TensorStore store = open_checkpoint(scratch.path()).tensors();
  remove_path(scratch / "step-00000007");
  std::vector<float> values(2);
  store.read("w", {{0, 2}}, reinterpret_cast<std::byte*>(values.data()), DType::f32);
  EXPECT_THAT(values, ElementsAre(7, 8));
}

TEST(CheckpointIndex, VersionOneSaysWhatTheHeadersOfItsCheckpointDo) {
  const Checkpoint checkpoint("tests/fixtures/checkpoint-v1/step-00000002");
  std::vector<std::string> paths;
  for (const Manifest::File& shard : checkpoint.manifest().shards)
    paths.push_back(checkpoint.folder() + "/" + shard.name);
  PieceIndex index;
  index.add_json(JsonField::parse(contents_of("tests/fixtures/rank-index-v1.json"), "the index"));
  const TensorStore by_index = index.open("the fixture", paths, false), by_headers = checkpoint.tensors();
  ASSERT_EQ(by_index.names(), by_headers.names());
  EXPECT_EQ(by_index.fingerprint(by_index.names()), by_headers.fingerprint(by_headers.names()));
}

TEST(CheckpointFolder, KeepsTheNewestAndNeverOverwrites) {
  const Scratch scratch;
  save_steps(scratch.path(), {1, 2, 3, 4}, /*keep=*/3);
  EXPECT_THAT(checkpoint_steps(scratch.path()), ElementsAre(4, 3, 2));
  EXPECT_TRUE(fails_with({"already holds step 4"}, [&] { save_steps(scratch.path(), {4}); }));
}

TEST(CheckpointFolder, OnlyAGoodCheckpointDisplacesAGoodOne) {
  const Scratch scratch;
  launch({{"dp", 2}}, {.device = DeviceKind::cpu}, [&](const DeviceMesh& mesh) {
    Checkpointer checkpoints(mesh, scratch.path(), {.keep = 1});
    const auto after_saving = [&](int64_t step, Standing standing) {
      checkpoints.save(step, {{"w", counting_tensor(mesh, {2}, 0, {Shard{0}})}}, {}, standing);
      checkpoints.wait();
      return checkpoint_steps(scratch.path());
    };
    EXPECT_THAT(after_saving(1, Standing::good), ElementsAre(1));
    EXPECT_THAT(after_saving(2, Standing::doubtful), ElementsAre(2, 1));
    EXPECT_THAT(after_saving(3, Standing::doubtful), ElementsAre(3, 1));
    EXPECT_THAT(after_saving(4, Standing::blown_up), ElementsAre(3, 1));
    EXPECT_EQ(open_checkpoint(scratch / "blown-up-step-00000004").step(), 4);
    EXPECT_THAT(after_saving(5, Standing::good), ElementsAre(5));
  });
  EXPECT_THAT(list_folder(scratch.path()), ElementsAre("step-00000005"));
}

TEST(CheckpointFolder, OneFlippedBitAnywhereIsFound) {
  const Scratch scratch;
  save_steps(scratch.path(), {2, 4, 6}, /*keep=*/0);
  replace_in_file(scratch / "step-00000006/manifest.json", "\"step\": 6", "\"step\": 7");
  replace_in_file(scratch / "step-00000004/rank-00001.safetensors", bytes_of<float>({5}), bytes_of<float>({7}));
  std::vector<std::string> reasons;
  const auto note = [&](const std::string&, const std::string& reason) { reasons.push_back(reason); };
  EXPECT_EQ(open_checkpoint(scratch.path(), note).step(), 2);
  EXPECT_THAT(reasons,
              ElementsAre(HasSubstr("manifest.json doesn't match"), HasSubstr("00001.safetensors doesn't match")));

  remove_path(scratch / "step-00000002/rank-00000.safetensors");
  EXPECT_TRUE(fails_with({"every checkpoint", "damaged"}, [&] { open_checkpoint(scratch.path()); }));
}

TEST(CheckpointFolder, ALaterVersionIsRefusedRatherThanPassedOver) {
  const Scratch scratch;
  save_steps(scratch.path(), {1, 2});
  replace_in_file(scratch / "step-00000002/manifest.json", "\"version\": 1", "\"version\": 3");
  EXPECT_TRUE(fails_with({"version 3", "newer weft"}, [&] { open_checkpoint(scratch.path()); }));
}

TEST(CheckpointFolder, RanksThatDoNotShareItAreToldAtOnce) {
  const Scratch scratch;
  EXPECT_TRUE(fails_with({"rank 1", "all the machines share"}, [&] {
    launch({{"dp", 2}}, {.device = DeviceKind::cpu},
           [&](const DeviceMesh& mesh) { Checkpointer(mesh, scratch / std::to_string(mesh.rank())); });
  }));
}

}  // namespace
}  // namespace weft::testing
