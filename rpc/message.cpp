#include "weft/rpc/message.h"

#include <algorithm>

#include "weft/runtime/bytes.h"

namespace weft::rpc::detail {
namespace {

/// What a blob costs beside its own bytes, so that the limit on size also bounds the memory of many empty ones.
constexpr size_t kBlobOverhead = 2048;

template <class T>
void append_bytes(std::string& text, std::span<const T> values) {
  if (!values.empty()) text.append(reinterpret_cast<const char*>(values.data()), values.size_bytes());
}

}  // namespace

size_t Message::size_with(size_t bytes, std::span<const Blob> blobs, size_t references) {
  size_t size = bytes + references * sizeof(ReferenceRecord);
  for (const Blob& blob : blobs) size += kBlobOverhead + blob.size;
  return size;
}

void append_for_writing(Message message, std::deque<Blob>& pieces) {
  const MessageHeader header{message.kind,         message.level,        message.id,
                             message.bytes.size(), message.blobs.size(), message.references.size()};
  const auto front = std::make_shared<std::string>();
  append_bytes<MessageHeader>(*front, {&header, 1});
  for (const Blob& blob : message.blobs) append_bytes<uint64_t>(*front, {&blob.size, 1});
  append_bytes<ReferenceRecord>(*front, message.references);
  *front += message.bytes;
  pieces.push_back({{front, reinterpret_cast<std::byte*>(front->data())}, front->size()});
  for (Blob& blob : message.blobs) {
    if (blob.size > 0) pieces.push_back(std::move(blob));
  }
}

std::span<std::byte> MessageReader::part() {
  switch (part_) {
    case kHeader: return std::as_writable_bytes(std::span(&header_, 1));
    case kBlobSizes: return std::as_writable_bytes(std::span(blob_sizes_));
    case kReferences: return std::as_writable_bytes(std::span(message_.references));
    case kBytes: return std::as_writable_bytes(std::span(message_.bytes));
    default: return {message_.blobs[part_ - kFirstBlob].data.get(), message_.blobs[part_ - kFirstBlob].size};
  }
}

std::optional<Message> MessageReader::advance(size_t size) {
  for (filled_ += size; filled_ == part().size(); filled_ = 0) {
    if (part_ == kHeader) accept_header();
    if (part_ == kBlobSizes) allocate_blobs();
    if (++part_ < kFirstBlob + blob_sizes_.size()) continue;
    part_ = kHeader;
    filled_ = charged_ = 0;
    return std::exchange(message_, {});
  }
  return std::nullopt;
}

std::optional<Message> MessageReader::consume(std::span<const std::byte>& input) {
  const size_t size = std::min(input.size(), space().size());
  std::copy_n(input.data(), size, space().data());
  input = input.subspan(size);
  return advance(size);
}

void MessageReader::charge(uint64_t count, size_t size) {
  if (count > (limit_ - charged_) / size) {
    fail("it sent a message that is over the limit of {}", weft::detail::format_bytes(limit_));
  }
  charged_ += count * size;
}

void MessageReader::accept_header() {
  check(header_.kind < Message::Kind::lost, "it sent something that is not a message");
  charge(header_.bytes, 1);
  charge(header_.blobs, kBlobOverhead);
  charge(header_.references, sizeof(ReferenceRecord));
  message_ = {header_.kind, header_.level, header_.id};
  message_.bytes.resize(header_.bytes);
  message_.references.resize(header_.references);
  blob_sizes_.resize(header_.blobs);
}

void MessageReader::allocate_blobs() {
  for (const uint64_t size : blob_sizes_) charge(size, 1);
  for (const uint64_t size : blob_sizes_) message_.blobs.push_back(Blob::allocate(size));
}

}  // namespace weft::rpc::detail
