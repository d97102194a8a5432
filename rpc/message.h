#pragma once

#include <deque>
#include <optional>
#include <span>

#include "weft/rpc/payload.h"

// On a connection, a message is its header, the size of each blob, its references, its bytes, and then each blob.

namespace weft::rpc::detail {

/// A remote reference in a message. references.h explains the token.
struct ReferenceRecord {
  int64_t owner = 0;
  uint64_t id = 0;
  uint64_t token = 0;
};

struct Message {
  enum class Kind : uint32_t {
    call,     ///< Its bytes begin with the function's name and signature. `id` numbers the call.
    create,   ///< A call whose result stays with the callee, as the object of its last reference.
    reply,    ///< The result of call `id`.
    failure,  ///< Its bytes are the error of call `id`.
    retain,   ///< To the owner: the worker whose rank is `id` is being sent these references.
    release,  ///< To the owner: the sender has dropped these references.
    idle,     ///< The sender is shutting down. `id` is 1 if it has sent anything since it last said so.
    heartbeat,
    lost,  ///< Never sent. A transport makes one when a connection ends, with the reason as its bytes.
  };

  /// What counts towards Options::max_message_bytes.
  static size_t size_with(size_t bytes, std::span<const Blob> blobs, size_t references);

  Kind kind = Kind::heartbeat;
  uint32_t level = 0;  ///< Of a call: one more than that of the call that its sender was serving.
  uint64_t id = 0;
  std::string bytes;
  std::vector<Blob> blobs;
  std::vector<ReferenceRecord> references;

  // The transport that receives it fills in these two.
  int sender = 0;
  Deadline arrival;
};

struct MessageHeader {
  Message::Kind kind;
  uint32_t level;
  uint64_t id, bytes, blobs, references;
};

/// Appends what is to be written to a connection, without copying the blobs.
void append_for_writing(Message message, std::deque<Blob>& pieces);

/// Puts messages together from the bytes of a connection, however those are cut up. It throws at a message that is
/// malformed or over the limit, before it allocates more than the limit, and is then of no further use.
class MessageReader {
 public:
  explicit MessageReader(size_t max_message_bytes) : limit_(max_message_bytes) {}

  /// Where the next bytes belong. It is never empty. For a tensor, it is the memory that the tensor will keep.
  std::span<std::byte> space() { return part().subspan(filled_); }
  /// Notes that the first `size` bytes of the space have been written. Returns the message, if that completes one.
  std::optional<Message> advance(size_t size);
  /// The same for bytes that are elsewhere. It takes as many as fit in the space from the front of `input`.
  std::optional<Message> consume(std::span<const std::byte>& input);

 private:
  enum Part { kHeader, kBlobSizes, kReferences, kBytes, kFirstBlob };

  std::span<std::byte> part();
  void accept_header();
  void allocate_blobs();
  /// Counts some things of `size` bytes each towards the limit.
  void charge(uint64_t count, size_t size);

  size_t limit_;
  size_t part_ = kHeader;
  size_t filled_ = 0;
  size_t charged_ = 0;
  MessageHeader header_{};
  std::vector<uint64_t> blob_sizes_;
  Message message_;
};

}  // namespace weft::rpc::detail
