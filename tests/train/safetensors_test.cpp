#include "weft/train/io/safetensors.h"

#include <gmock/gmock.h>
#include <unistd.h>

#include <cmath>
#include <numeric>

#include "tests/support/errors.h"
#include "tests/support/scratch.h"
#include "weft/train/io/tensor_store.h"

namespace weft::testing {

using namespace detail;

namespace {

using ::testing::ElementsAre;

std::string safetensors_bytes(const std::string& header, const std::string& data) {
  return bytes_of<uint64_t>({header.size()}) + header + data;
}

TensorStore store_of(const std::string& path) {
  const SafetensorsFile file(path);
  TensorStore store(path);
  for (const auto& [name, entry] : file.entries) store.add(file, name);
  return store;
}

std::vector<float> read_floats(const TensorStore& store, const std::string& name, const Region& region) {
  const Tensor tensor = Tensor::zeros(*make_cpu_device(), shape_of(region), DType::f32);
  store.read(name, region, tensor);
  return tensor.values();
}

void write_floats(SafetensorsWriter& writer, const std::string& name, const Region& region,
                  const std::vector<float>& values) {
  writer.write(name, region, reinterpret_cast<const std::byte*>(values.data()));
}

TEST(Safetensors, PiecesWrittenInAnyOrderReadBackByAnyRegion) {
  const Scratch scratch;
  SafetensorsWriter writer(scratch / "a", {{"m", {2, 3}}, {"scalar", {}}, {"empty", {0, 4}}});
  write_floats(writer, "m", {{0, 2}, {1, 3}}, {1, 2, 4, 5});
  write_floats(writer, "scalar", {}, {7.5F});
  write_floats(writer, "m", {{0, 2}, {0, 1}}, {0, 3});
  EXPECT_FALSE(is_file(scratch / "a"));
  writer.commit();

  const TensorStore store = store_of(scratch / "a");
  EXPECT_THAT(read_floats(store, "m", {{0, 2}, {0, 3}}), ElementsAre(0, 1, 2, 3, 4, 5));
  EXPECT_THAT(read_floats(store, "m", {{0, 2}, {1, 2}}), ElementsAre(1, 4));
  EXPECT_THAT(read_floats(store, "scalar", {}), ElementsAre(7.5F));
  EXPECT_EQ(store.shape("empty"), (Shape{0, 4}));
  EXPECT_EQ(SafetensorsFile(scratch / "a").metadata.at("format"), "pt");
}

TEST(Safetensors, ABoxOfATensorLargerThanTheBuffersIsExact) {
  const Scratch scratch;
  const Shape shape{700, 20, 30};
  std::vector<float> values(product(shape));
  std::iota(values.begin(), values.end(), 0.0F);
  SafetensorsWriter writer(scratch / "a", {{"t", shape}});
  write_floats(writer, "t", whole_region(shape), values);
  writer.commit();

  std::vector<float> expected;
  for (int index = 0; index < product(shape); ++index) {
    if (index / 600 >= 3 && index / 30 % 20 < 19 && index % 30 >= 2) expected.push_back(values[index]);
  }
  EXPECT_TRUE(read_floats(store_of(scratch / "a"), "t", {{3, 700}, {0, 19}, {2, 30}}) == expected);
}

TEST(Safetensors, AnUnfinishedFileLeavesTheOldOneAndNothingElse) {
  const Scratch scratch;
  scratch.write("a", "old");
  EXPECT_TRUE(fails_with({"\"m\" has 4 elements, and 1 were written"}, [&] {
    SafetensorsWriter writer(scratch / "a", {{"m", {4}}});
    write_floats(writer, "m", {{0, 1}}, {1});
    writer.commit();
  }));
  EXPECT_EQ(contents_of(scratch / "a"), "old");
  EXPECT_THAT(list_folder(scratch.path()), ElementsAre("a"));
}

TEST(Safetensors, ASecondWriterOfTheSameFileIsRefused) {
  const Scratch scratch;
  SafetensorsWriter first(scratch / "a", {});
  EXPECT_TRUE(fails_with({"another job is writing"}, [&] { SafetensorsWriter(scratch / "a", {}); }));
  first.commit();
  EXPECT_TRUE(SafetensorsFile(scratch / "a").entries.empty());
}

TEST(Safetensors, HalfPrecisionIsExactAtAnUnalignedOffset) {
  const Scratch scratch;
  const std::string path =
      scratch.write("a", safetensors_bytes(R"({"h":{"dtype":"F16","shape":[6],"data_offsets":[0,12]}})",
                                           bytes_of<uint16_t>({0x3c00, 0xc100, 0x0001, 0x03ff, 0x7bff, 0xfc00})));
  ASSERT_EQ(SafetensorsFile(path).entries.at("h").bytes.begin % 2, 1);
  EXPECT_THAT(read_floats(store_of(path), "h", {{0, 6}}),
              ElementsAre(1, -2.5F, 0x1p-24F, 1023 * 0x1p-24F, 65504, -INFINITY));
}

TEST(Safetensors, EachKindOfDamageIsNamed) {
  const Scratch scratch;
  const auto refused = [&](const std::string& bytes, std::string_view phrase) {
    return fails_with({"bad", phrase}, [&] { SafetensorsFile(scratch.write("bad", bytes)); });
  };
  const auto one = [](const std::string& shape, const std::string& offsets, size_t bytes) {
    return safetensors_bytes(fmt::format(R"({{"t":{{"dtype":"F32","shape":{},"data_offsets":{}}}}})", shape, offsets),
                             std::string(bytes, 0));
  };
  EXPECT_TRUE(refused("abc", "cut short"));
  EXPECT_TRUE(refused(bytes_of<uint64_t>({uint64_t{1} << 62}) + "{}", "header claims 4611686018427387904 bytes"));
  EXPECT_TRUE(refused(bytes_of<uint64_t>({99}) + "{}", "cut short"));
  EXPECT_TRUE(refused("version https://git-lfs.github.com/spec/v1\n", "git lfs pull"));
  EXPECT_TRUE(refused(safetensors_bytes("{", ""), "not valid JSON"));
  EXPECT_TRUE(refused(safetensors_bytes(std::string(5000, '[') + std::string(5000, ']'), ""), "levels deep"));
  EXPECT_TRUE(refused(one("[2]", "[0,8]", 4), "cut short"));
  EXPECT_TRUE(refused(one("[2]", "[0,8]", 12), "damaged"));
  EXPECT_TRUE(refused(one("[2]", "[4,12]", 12), "gap"));
  EXPECT_TRUE(refused(one("[3]", "[0,8]", 8), "take 12 bytes"));
  EXPECT_TRUE(refused(one("[-2]", "[0,8]", 8), "t.shape[0]"));
  EXPECT_TRUE(refused(one("[4294967296,4294967296]", "[0,0]", 0), "no tensor is that large"));
}

TEST(Safetensors, AFileCutShortWhileOpenIsAnErrorAndNotASignal) {
  const Scratch scratch;
  const MappedFile file(scratch.write("a", std::string(1 << 18, 'x')));
  ASSERT_EQ(truncate((scratch / "a").c_str(), 10), 0);
  EXPECT_TRUE(fails_with({"cut short while in use"}, [&] { file.window(1 << 17, 4); }));
}

}  // namespace
}  // namespace weft::testing
