#include <gmock/gmock.h>
#include <unistd.h>

#include <numeric>
#include <random>

#include "tests/support/errors.h"
#include "tests/support/scratch.h"
#include "weft/train/data/permutation.h"
#include "weft/train/data/token_stream.h"

namespace weft::testing {

using namespace detail;

namespace {

using ::testing::ElementsAre;

std::vector<int32_t> all_tokens(const std::vector<std::string>& paths, const TokenStreamOptions& options = {}) {
  const TokenStream stream(paths, options);
  std::vector<int32_t> tokens(stream.size());
  stream.read(0, tokens);
  return tokens;
}

std::string llm_c_header(int32_t magic, int32_t version, int32_t count) {
  std::vector<int32_t> header{magic, version, count};
  header.resize(256);
  return bytes_of(header);
}

std::string numpy_header(const std::string& type, const std::string& shape, const char* fortran = "False") {
  const std::string dict =
      fmt::format("{{'descr': '{}', 'fortran_order': {}, 'shape': {}, }}  \n", type, fortran, shape);
  return std::string("\x93NUMPY\x01\x00", 8) + bytes_of<uint16_t>({static_cast<uint16_t>(dict.size())}) + dict;
}

/// Of int32 sequences of one token each.
std::string megatron_index(int64_t sequences, const std::vector<int64_t>& documents) {
  std::vector<int64_t> offsets(sequences);
  for (int64_t i = 0; i < sequences; ++i) offsets[i] = 4 * i;
  return std::string("MMIDIDX\0\0", 9) + bytes_of<int64_t>({1}) + '\4' +
         bytes_of<int64_t>({sequences, std::ssize(documents)}) + bytes_of(std::vector<int32_t>(sequences, 1)) +
         bytes_of(offsets) + bytes_of(documents);
}

TEST(TokenFiles, IdsPastSixteenBitsAreExactInEveryFormat) {
  const Scratch scratch;
  const std::vector<int32_t> ids{65535, 65536, 128255};
  EXPECT_EQ(all_tokens({scratch.write("shard.bin", llm_c_header(20240801, 7, 3) + bytes_of(ids))}), ids);
  EXPECT_EQ(all_tokens({scratch.write("a.npy", numpy_header("<u4", "(3,)") + bytes_of(ids))}), ids);
  EXPECT_EQ(
      all_tokens({scratch.write("b.npy", numpy_header("<i8", "(3, 1)") + bytes_of<int64_t>({65535, 65536, 128255}))}),
      ids);
  EXPECT_EQ(all_tokens({scratch.write("bare.bin", bytes_of(ids))}, {.headerless = TokenType{4}}), ids);

  const std::string data = scratch.write("set.bin", bytes_of(ids));
  const std::string index = scratch.write("set.idx", megatron_index(3, {0, 2, 3}));
  for (const auto& paths : {std::vector{data}, {index}, {scratch / "set"}, {data, index}})
    EXPECT_EQ(all_tokens(paths), ids);
}

TEST(TokenFiles, MegatronSetsNamedByBothFilesAreReadOnce) {
  const Scratch scratch;
  const std::string a = scratch.write("a.bin", bytes_of<int32_t>({1})),
                    b = scratch.write("b.bin", bytes_of<int32_t>({2}));
  const std::string index = megatron_index(1, {0, 1});
  const std::string a_index = scratch.write("a.idx", index), b_index = scratch.write("b.idx", index);
  EXPECT_THAT(all_tokens({a, b, a_index, b_index}), ElementsAre(1, 2));
  EXPECT_THAT(all_tokens({a_index, b_index, a, b}), ElementsAre(1, 2));
}

TEST(TokenFiles, AMegatronIndexWhoseDocumentTableEndsEarlyIsReadWhole) {
  const Scratch scratch;
  scratch.write("a.bin", bytes_of<int32_t>({1, 2, 3}));
  EXPECT_THAT(all_tokens({scratch.write("a.idx", megatron_index(3, {0, 1}))}), ElementsAre(1, 2, 3));
}

TEST(TokenFiles, AWindowsLineEndFarIntoATextIsConverted) {
  const Scratch scratch;
  const std::string line((2 << 20) - 1, 'a');
  EXPECT_EQ(TokenStream({scratch.write("a.txt", line + "\r\n")}).size(), std::ssize(line) + 1);
}

TEST(TokenFiles, AnyPartOfAWindowsTextReadsAsWithPlainLineEnds) {
  const Scratch scratch;
  std::mt19937 random(0);
  std::string saved = "\xEF\xBB\xBF";
  std::vector<int32_t> plain;
  while (plain.size() < 100'000) {
    const std::string_view part = std::array{"\r\n", "\r\n", "a", "\rb", "\n"}[random() % 5];
    saved += part;
    plain.insert(plain.end(), part.begin() + (part == "\r\n" ? 1 : 0), part.end());
  }
  const std::string path = scratch.write("a.txt", saved);
  ASSERT_EQ(all_tokens({path}), plain);
  const TokenStream stream({path});
  for (int read = 0; read < 200; ++read) {
    std::vector<int32_t> tokens(1 + random() % 99);
    const auto first = static_cast<int64_t>(random() % (plain.size() - tokens.size()));
    stream.read(first, tokens);
    ASSERT_TRUE(std::equal(tokens.begin(), tokens.end(), plain.begin() + first)) << first;
  }
}

TEST(TokenFiles, WhatCannotBeBareTokensOfTheGivenWidthIsNamed) {
  const Scratch scratch;
  std::mt19937 random(0);
  const auto tokens = [&]<class Token>(Token, uint32_t vocab_size) {
    std::vector<Token> ids(500);
    for (Token& id : ids) id = static_cast<Token>(random() % vocab_size);
    return bytes_of(ids);
  };
  std::string prose;
  while (prose.size() < 300) prose += "# A title, caf\xC3\xA9\n";
  const auto open = [&](const std::string& name, const std::string& bytes, int width) {
    return open_token_file(scratch.write(name, bytes), TokenType{width});
  };
  for (const auto& [name, bytes, phrase] :
       std::vector<std::array<std::string, 3>>{{"a.bin", tokens(uint32_t{}, 50), "32-bit tokens"},
                                               {"a.bin", tokens(uint32_t{}, 151'936), "32-bit tokens"},
                                               {"a.bin", tokens(uint64_t{}, 50'257), "64-bit tokens"},
                                               {"a.md", prose, "Markdown"},
                                               {"a.bin", prose, "is text"},
                                               {"a.txt", "{\"text\": \"a\"}\n", "JSON"},
                                               {"a.bin", "\x1F\x8B\x08" + tokens(uint8_t{}, 256), "gzip"},
                                               {"a", "PAR1\x15" + tokens(uint8_t{}, 256), "Parquet"},
                                               {"a.npz", "PK\x03\x04", "zip"}}) {
    EXPECT_TRUE(fails_with({name, phrase, "--token-bits"}, [&, n = name, b = bytes] { open(n, b, 2); }));
  }
  for (const uint32_t vocab_size : {2, 65, 256, 50'257, 65'536}) {
    EXPECT_EQ(open("tokens", tokens(uint16_t{}, vocab_size), 2).size, 500) << vocab_size;
    EXPECT_EQ(open("tokens", tokens(uint32_t{}, vocab_size), 4).size, 500) << vocab_size;
  }
}

TEST(TokenFiles, OnlyPlainTextIsReadAsBytes) {
  const Scratch scratch;
  for (const char* text : {"{a} is a set", "[1] A note", "{\n  \"a\": 1\n} is JSON", "PAR1 is a gene"})
    EXPECT_EQ(data_kind(scratch.write("a.txt", text)), DataKind::text) << text;
  for (const char* records : {"\xEF\xBB\xBF\r\n{\"text\": \"a\"}", "[\n {\n  \"text\" : \"a\"}]", "\x28\xB5\x2F\xFD"}) {
    EXPECT_EQ(data_kind(scratch.write("a.txt", records)), DataKind::corpus) << records;
    EXPECT_TRUE(fails_with({"a.txt", "weft-tokenize"}, [&] { open_token_file(scratch / "a.txt"); }));
  }
  EXPECT_TRUE(fails_with({"a.txt is a PDF"}, [&] { data_kind(scratch.write("a.txt", "%PDF-1.7\n")); }));
  EXPECT_TRUE(fails_with({"UTF-16"}, [&] { data_kind(scratch.write("a.txt", {"\0a\0 \0b", 6})); }));
}

TEST(TokenFiles, Version1OfATokenizersRecordIsReadAndALaterOneRefused) {
  const Scratch scratch;
  const std::string path = "tests/fixtures/tokenized-v1/text.bin";
  EXPECT_THAT(open_token_file(path).record, ::testing::HasSubstr(R"("name":"tokenized-v1")"));
  EXPECT_EQ(all_tokens({path}).size(), 93U);
  EXPECT_EQ(open_token_file("tests/fixtures/tokens.bin").record, "");
  const std::string later = scratch.write("later.bin", contents_of(path).replace(260, 1, "\2"));
  EXPECT_TRUE(fails_with({"later.bin", "version 2"}, [&] { open_token_file(later); }));
}

TEST(TokenFiles, ManyFilesOfDifferentFormatsAreOneStream) {
  const Scratch scratch;
  const std::vector paths{scratch.write("a.bin", llm_c_header(20240520, 1, 2) + bytes_of<uint16_t>({1, 65535})),
                          scratch.write("b.bin", llm_c_header(20240520, 1, 0)),
                          scratch.write("c.npy", numpy_header("|u1", "(1,)") + "\3"),
                          scratch.write("d.bin", bytes_of<uint16_t>({4, 5}))};
  const TokenStream stream(paths, {.headerless = TokenType{2}});
  std::vector<int32_t> tokens(3);
  stream.read(1, tokens);
  EXPECT_THAT(tokens, ElementsAre(65535, 3, 4));

  const auto fingerprint_of = [&](const std::vector<int32_t>& ids) {
    return TokenStream({scratch.write("e.bin", bytes_of(ids))}, {.headerless = TokenType{4}}).fingerprint();
  };
  EXPECT_EQ(stream.fingerprint(), fingerprint_of({1, 65535, 3, 4, 5}));
  EXPECT_NE(stream.fingerprint(), fingerprint_of({1, 65535, 3, 4, 6}));
}

TEST(TokenFiles, TextIsTheSameWithAByteOrderMarkAndWindowsLineEnds) {
  const Scratch scratch;
  for (const char* text : {"a\n\xC3\xA9\n",
                           "\xEF\xBB\xBF"
                           "a\n\xC3\xA9\n",
                           "\xEF\xBB\xBF"
                           "a\r\n\xC3\xA9\r\n"}) {
    EXPECT_THAT(all_tokens({scratch.write("a.txt", text)}), ElementsAre('a', '\n', 0xC3, 0xA9, '\n'));
  }
}

TEST(TokenFiles, ATokenOutsideTheVocabularyNamesItsFileAndOffset) {
  const Scratch scratch;
  const std::string good = scratch.write("good.npy", numpy_header("<i2", "(2,)") + bytes_of<int16_t>({1, 9}));
  for (const int16_t token : {10, -1}) {
    const std::string bad = scratch.write("bad.npy", numpy_header("<i2", "(2,)") + bytes_of<int16_t>({1, token}));
    EXPECT_TRUE(fails_with({"bad.npy", "offset 1 ", fmt::format("is {},", token), "vocabulary of 10"},
                           [&] { all_tokens({good, bad}, {.vocab_size = 10}); }));
  }
}

TEST(TokenFiles, BadFilesAreRefusedOnOpening) {
  const Scratch scratch;
  const auto refused = [&](const std::string& name, const std::string& bytes, std::string_view phrase) {
    return fails_with({name, phrase}, [&] { TokenStream({scratch.write(name, bytes)}); });
  };
  EXPECT_TRUE(refused("empty.txt", "", "is empty"));
  EXPECT_TRUE(refused("wide.txt", std::string("\xFF\xFEh\0", 4), "UTF-16"));
  EXPECT_TRUE(refused("bare.bin", "abcd", "--token-bits"));
  EXPECT_TRUE(refused("short.bin", llm_c_header(20240520, 1, 3) + "ab", "should hold 3 tokens"));
  EXPECT_TRUE(refused("new.bin", llm_c_header(20240520, 2, 0), "version 2"));
  EXPECT_TRUE(refused("float.npy", numpy_header("<f4", "(1,)") + "abcd", "'<f4'"));
  EXPECT_TRUE(refused("fortran.npy", numpy_header("|u1", "(2, 2)", "True") + "abcd", "Fortran"));
  EXPECT_TRUE(refused("huge.npy", numpy_header("|u1", "(99999999999, 99999999999)"), "no array has the shape"));
  scratch.write("set.bin", std::string(20, 0));
  EXPECT_TRUE(refused("set.idx", megatron_index(5, {0, 7}), "5 sequences, but its document table runs from 0 to 7"));
  EXPECT_TRUE(refused("set.idx", megatron_index(5, {0, 5}).substr(0, 60), "don't hold 5 sequences"));
  EXPECT_TRUE(fails_with({"set.bin", "should hold 6 tokens"},
                         [&] { TokenStream({scratch.write("set.idx", megatron_index(6, {0, 6}))}); }));
  EXPECT_TRUE(fails_with({"missing.txt", "No such file"}, [&] { TokenStream({scratch / "missing.txt"}); }));
  EXPECT_TRUE(fails_with({"a.txt is text", "b.bin holds tokens"}, [&] {
    TokenStream({scratch.write("a.txt", "a"), scratch.write("b.bin", llm_c_header(20240520, 1, 0))});
  }));
}

TEST(TokenFiles, AHundredGigabytesOpenAndReadAtTheFarEnd) {
  const Scratch scratch;
  const std::string path = scratch.write("sparse.bin", "");
  ASSERT_EQ(truncate(path.c_str(), 100'000'000'000), 0);
  std::ofstream(path, std::ios::app) << bytes_of<uint16_t>({7});
  const TokenStream stream({path}, {.headerless = TokenType{2}});
  std::vector<int32_t> tokens(2);
  stream.read(49'999'999'999, tokens);
  EXPECT_THAT(tokens, ElementsAre(0, 7));
}

std::vector<int64_t> shuffled_order(int64_t size, uint64_t seed, uint64_t epoch) {
  std::vector<int64_t> order(size);
  for (int64_t index = 0; index < size; ++index) order[index] = shuffled_index(index, size, seed, epoch);
  return order;
}

TEST(Shuffle, VisitsEverySampleOnce) {
  for (const int64_t size : {1, 2, 3, 16, 255, 256, 257, 5000}) {
    std::vector<int64_t> order = shuffled_order(size, 1, 0), sorted(size);
    std::iota(sorted.begin(), sorted.end(), 0);
    std::sort(order.begin(), order.end());
    EXPECT_EQ(order, sorted);
  }
}

TEST(Shuffle, ChangesWithTheSeedAndTheEpochAndIsEven) {
  EXPECT_NE(shuffled_order(100, 1, 0), shuffled_order(100, 2, 0));
  EXPECT_NE(shuffled_order(100, 1, 0), shuffled_order(100, 1, 1));
  std::vector<int> first(5);
  for (uint64_t seed = 0; seed < 2000; ++seed) ++first[shuffled_index(0, 5, seed, 0)];
  for (const int count : first) EXPECT_NEAR(count, 400, 72);  // Four standard deviations.
}

}  // namespace
}  // namespace weft::testing
