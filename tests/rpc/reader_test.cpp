#include "tests/rpc/workers.h"
#include "weft/rpc/message.h"

namespace weft::rpc::detail {
namespace {

constexpr size_t kReaderLimit = 1 << 14;

std::string on_the_wire(const Message& message) {
  std::deque<Blob> pieces;
  append_for_writing(message, pieces);
  std::string bytes;
  for (const Blob& piece : pieces) bytes.append(reinterpret_cast<const char*>(piece.data.get()), piece.size);
  return bytes;
}

std::vector<Message> read_in_pieces(std::string_view bytes, size_t piece_size) {
  MessageReader reader(kReaderLimit);
  std::vector<Message> messages;
  for (size_t at = 0; at < bytes.size(); at += piece_size) {
    for (auto piece = std::as_bytes(std::span(bytes.substr(at, piece_size))); !piece.empty();) {
      if (auto message = reader.consume(piece)) messages.push_back(*std::move(message));
    }
  }
  return messages;
}

Blob blob_of(size_t size, int byte) {
  Blob blob = Blob::allocate(size);
  std::memset(blob.data.get(), byte, size);
  return blob;
}

TEST(MessageReader, ReadsMessagesHoweverTheyAreCut) {
  const Message full{Message::Kind::call, 2, 77, "text", {blob_of(5, 1), blob_of(0, 0), blob_of(300, 2)}, {{1, 2, 3}}};
  const std::string bytes = on_the_wire(full) + on_the_wire({Message::Kind::idle}) + on_the_wire(full);
  for (const size_t piece_size : {1, 7, 64, 10'000}) {
    std::string again;
    for (const Message& message : read_in_pieces(bytes, piece_size)) again += on_the_wire(message);
    EXPECT_EQ(again, bytes) << piece_size;
  }
}

TEST(MessageReader, HasTheSameLimitAsTheSender) {
  Message message{.bytes = "abc", .blobs = {blob_of(9, 1)}, .references = {{}}};
  message.bytes.resize(3 + kReaderLimit - Message::size_with(3, message.blobs, 1));
  EXPECT_EQ(read_in_pieces(on_the_wire(message), 100).size(), 1);
  message.bytes += 'x';
  EXPECT_TRUE(fails_with({"over the limit of 16.0 KiB"}, [&] { read_in_pieces(on_the_wire(message), 100); }));
}

TEST(MessageReader, RefusesAHeaderThatMakesNoSense) {
  for (const MessageHeader header : {MessageHeader{.kind = Message::Kind::lost}, MessageHeader{.bytes = UINT64_MAX},
                                     MessageHeader{.blobs = 1ULL << 61}, MessageHeader{.references = 1ULL << 61}}) {
    EXPECT_TRUE(
        fails_with({"it sent"}, [&] { read_in_pieces({reinterpret_cast<const char*>(&header), sizeof header}, 9); }));
  }
}

}  // namespace
}  // namespace weft::rpc::detail
