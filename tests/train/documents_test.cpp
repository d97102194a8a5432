#include <gmock/gmock.h>

#include <map>
#include <numeric>
#include <random>
#include <set>

#include "tests/support/allocations.h"
#include "tests/support/devices.h"
#include "tests/support/errors.h"
#include "tests/support/scratch.h"
#include "weft/train/data/token_loader.h"

namespace weft::testing {
namespace {

using ::testing::ElementsAre;
using Ids = std::vector<int32_t>;

/// Document i counts up from 1000 * (i + `first`), and its even tokens have no label.
std::string counting_documents(const std::vector<int>& lengths, int first = 1) {
  Ids tokens, labels;
  std::map<int64_t, std::vector<int64_t>> starts;
  for (const int length : lengths) {
    starts[length].push_back(std::ssize(tokens));
    for (int at = 0; at < length; ++at) {
      tokens.push_back(1000 * first + at);
      labels.push_back(at % 2 == 0 ? -100 : tokens.back());
    }
    ++first;
  }
  std::string table, groups;
  for (const auto& [length, list] : starts) {
    table += bytes_of(list);
    groups += bytes_of<int64_t>({length, std::ssize(list)});
  }
  const std::string notes = R"({"digest": "", "largest": 0, "largest_record": 1})";
  std::string header = "WEFTDOCS" + bytes_of<int64_t>({1, std::ssize(tokens), std::ssize(lengths), std::ssize(starts),
                                                       std::ssize(notes)});
  header.resize(1024);
  return header + bytes_of(tokens) + bytes_of(labels) + table + groups + notes;
}

Ids ids_in(const DTensor& tensor) {
  const std::vector<float> values = tensor.full_tensor().values();
  return {values.begin(), values.end()};
}

/// The first token and the size of each piece in a batch, once its positions and targets have been checked.
std::multiset<std::pair<int, int>> pieces_in(const Batch& batch) {
  const Ids tokens = ids_in(batch.tokens), targets = ids_in(batch.targets), positions = ids_in(batch["positions"]);
  std::multiset<std::pair<int, int>> pieces;
  for (size_t at = 0; at < tokens.size(); ++at) {
    EXPECT_EQ(targets[at], tokens[at] > 0 && tokens[at] % 2 == 0 ? tokens[at] + 1 : -100);
    EXPECT_EQ(tokens[at] - positions[at], tokens.at(at - positions[at]));
    const bool ends = at + 1 == tokens.size() || positions[at + 1] == 0;
    if (ends && tokens[at] > 0) pieces.emplace(tokens[at] - positions[at], positions[at] + 1);
  }
  return pieces;
}

WEFT_DEVICE_SUITE(Documents);

TEST_P(Documents, EachEpochHasEveryDocumentOnceInOtherCompany) {
  const Scratch scratch;
  std::mt19937 random(1);
  std::vector<int> lengths(60);
  std::multiset<std::pair<int, int>> expected;
  for (int index = 0; index < 60; ++index) {
    lengths[index] = 2 + static_cast<int>(random() % 12);
    expected.emplace(1000 * (index + 1), lengths[index] - 1);
  }
  const TokenStream stream({scratch.write("a.bin", counting_documents({lengths.begin(), lengths.begin() + 25})),
                            scratch.write("b.bin", counting_documents({lengths.begin() + 25, lengths.end()}, 26))});
  on_mesh({{"dp", 1}}, [&](const DeviceMesh& mesh) {
    TokenLoader loader(stream, mesh, {.batch = 1, .seq = 16});
    std::vector<std::set<Ids>> rows(2);
    for (std::set<Ids>& epoch : rows) {
      std::multiset<std::pair<int, int>> seen;
      for (const Batch& batch : loader) {
        seen.merge(pieces_in(batch));
        const Ids tokens = *epoch.insert(ids_in(batch.tokens)).first;
        EXPECT_EQ(loader.tokens_in_batch(), 16 - std::ranges::count(tokens, 0));
      }
      EXPECT_EQ(seen, expected);
    }
    EXPECT_NE(rows[0], rows[1]);
  });
}

TEST_P(Documents, RowsDependOnThePositionAndNotOnTheMeshOrTheBatch) {
  const Scratch scratch;
  const TokenStream stream({scratch.write("a.bin", counting_documents({5, 3, 3, 9, 2, 5, 5, 4, 3, 7, 7, 2}))});
  Ids tokens, positions;
  on_mesh({{"dp", 1}}, [&](const DeviceMesh& mesh) {
    TokenLoader loader(stream, mesh, {.batch = 15, .seq = 8, .seed = 3});
    const Batch& batch = loader.next();
    tokens = ids_in(batch.tokens);
    positions = ids_in(batch["positions"]);
  });
  on_mesh({{"dp", 3}}, [&](const DeviceMesh& mesh) {
    TokenLoader loader(stream, mesh, {.batch = 4, .seq = 8, .seed = 3});
    loader.seek(11);
    const Batch& batch = loader.next();
    EXPECT_EQ(ids_in(batch.tokens), Ids(tokens.begin() + 88, tokens.end()));
    EXPECT_EQ(ids_in(batch["positions"]), Ids(positions.begin() + 88, positions.end()));
    EXPECT_EQ(loader.tokens_in_batch(), 32 - std::count(tokens.begin() + 88, tokens.end(), 0));
  });
}

TEST_P(Documents, ALongOneIsRefusedUnlessItMayBeSplitCutOrDropped) {
  const Scratch scratch;
  const TokenStream stream({scratch.write("a.bin", counting_documents({5, 11, 2, 9}))});
  EXPECT_TRUE(fails_with({"2 of the 4 documents", "longest has 11", "--seq 10"}, [&] { count_samples(stream, 4); }));
  on_mesh({{"dp", 1}}, [&](const DeviceMesh& mesh) {
    const auto pieces = [&](TooLong too_long) {
      return pieces_in(TokenLoader(stream, mesh, {.batch = 9, .seq = 4, .too_long = too_long}).next_in_epoch());
    };
    using P = std::pair<int, int>;
    EXPECT_THAT(pieces(TooLong::drop), ElementsAre(P(1000, 4), P(3000, 1)));
    EXPECT_THAT(pieces(TooLong::cut), ElementsAre(P(1000, 4), P(2000, 4), P(3000, 1), P(4000, 4)));
    EXPECT_THAT(pieces(TooLong::split),
                ElementsAre(P(1000, 4), P(2000, 4), P(2004, 4), P(2008, 2), P(3000, 1), P(4000, 4), P(4004, 4)));
  });
}

TEST_P(Documents, AStreamInTheSameMixEndsItsDocumentsAtTheGivenIds) {
  const Scratch scratch;
  const TokenStream text({scratch.write("a.bin", bytes_of<uint16_t>({7, 8, 1, 9, 2, 5}))},
                         {.headerless = TokenType{2}});
  const TokenStream documents({scratch.write("b.bin", counting_documents({3, 3}))});
  on_mesh({{"dp", 2}}, [&](const DeviceMesh& mesh) {
    TokenLoader loader({{text}, {documents}}, mesh, {.batch = 2, .seq = 5, .shuffle = false, .document_ends = {1, 2}});
    const Batch& batch = loader.next();
    EXPECT_THAT(ids_in(batch.tokens), ElementsAre(7, 8, 1, 9, 2, 1000, 1001, 2000, 2001, 0));
    EXPECT_THAT(ids_in(batch.targets), ElementsAre(8, 1, -100, 2, -100, 1001, -100, 2001, -100, -100));
    EXPECT_THAT(ids_in(batch["positions"]), ElementsAre(0, 1, 2, 0, 1, 0, 1, 0, 1, 0));
    EXPECT_FALSE(TokenLoader(text, mesh, {.batch = 2, .seq = 5}).next().contains("positions"));
  });
}

TEST(DocumentsOnTheCpu, ABatchAllocatesNothing) {
  const Scratch scratch;
  launch({{"dp", 1}}, {.device = DeviceKind::cpu}, [&](const DeviceMesh& mesh) {
    TokenLoader loader(TokenStream({scratch.write("a.bin", counting_documents({5, 2, 2, 9}))}), mesh, {.seq = 8});
    const int64_t before = allocations_so_far();
    for (int step = 0; step < 3; ++step) loader.next();
    EXPECT_EQ(allocations_so_far(), before);
  });
}

TEST(DocumentPacking, RowsAreNearlyFullForAThousandDocumentsOrABillion) {
  for (const int64_t each : {5, 5'000'000}) {
    std::vector<DocumentGroup> groups;
    for (int64_t length = 32; length <= 224; ++length) groups.push_back({length, each, (length - 32) * each});
    for (const int64_t seq : {256, 512, 2048}) {
      const Packing packing(groups, seq, TooLong::refuse);
      EXPECT_EQ(packing.tokens(), each * 193 * 127);
      EXPECT_GT(static_cast<double>(packing.tokens()) / static_cast<double>(packing.rows() * seq), 0.97) << seq;
    }
  }
}

TEST(DocumentFiles, Version1IsRead) {
  const TokenStream stream({"tests/fixtures/documents-v1/documents.bin"});
  EXPECT_EQ(stream.documents(), 3);
  Ids tokens(3), targets(3);
  stream.read_document(1, 0, tokens, targets);
  EXPECT_THAT(tokens, ElementsAre(5, 6, 7));
  EXPECT_THAT(targets, ElementsAre(-100, 7, 70000));
  EXPECT_TRUE(fails_with({"record 1", "70000"}, [&] { TokenStream({stream.name()}, {.vocab_size = 70000}); }));
}

TEST(DocumentFiles, OneThatIsDamagedOrNewerOrBesideAStreamIsRefused) {
  const Scratch scratch;
  const std::string whole = counting_documents({3, 4});
  const auto read = [&](const std::string& bytes) {
    Ids tokens(2), targets(2);
    TokenStream({scratch.write("a.bin", bytes)}, {.vocab_size = 3000}).read_document(0, 0, tokens, targets);
  };
  const auto with = [&](size_t at, char byte) { return std::string(whole).replace(at, 1, 1, byte); };
  constexpr size_t kLabels = 1024 + 4 * 7, kTable = kLabels + 4 * 7, kGroups = kTable + 8 * 2;
  read(whole);
  EXPECT_TRUE(fails_with({"version 2"}, [&] { read(with(8, 2)); }));
  for (const std::string& bytes :
       {whole.substr(0, whole.size() - 1), with(16, 8), with(kLabels + 6, 1), with(kTable, 5), with(kGroups, 2)}) {
    EXPECT_TRUE(fails_with({"a.bin is damaged"}, [&] { read(bytes); }));
  }
  EXPECT_TRUE(
      fails_with({"mix them"}, [&] { TokenStream({scratch.write("a.bin", whole), "tests/fixtures/tokens.bin"}); }));
}

}  // namespace
}  // namespace weft::testing
