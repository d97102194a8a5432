#include "weft/cli/documents.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "weft/cli/tokenizer.h"
#include "weft/models/config_json.h"
#include "weft/runtime/error.h"
#include "weft/runtime/words.h"

namespace weft::cli {

using namespace detail;

namespace {

constexpr const char* kEosKey = "eos_token_id";

/// Those of each of the set's files, if they are document files.
std::vector<JsonField> notes_of(const DataSet& set) {
  std::vector<JsonField> notes;
  for (const TokenFile& file : set.tokens.files()) {
    if (file.documents) notes.push_back(JsonField::parse(file.documents->notes(), "the notes of " + file.file.path()));
  }
  return notes;
}

int64_t total_of(const DataSet& set, const char* key) {
  int64_t total = 0;
  for (const JsonField& notes : notes_of(set)) total += notes[key] ? notes[key].integer(0, INT64_MAX >> 20) : 0;
  return total;
}

/// Python reads a template's file with plain line ends.
bool is_same_template(std::string first, std::string second) {
  std::erase(first, '\r');
  std::erase(second, '\r');
  return first == second;
}

/// The model's chat template, if it has exactly one.
std::string template_in(const StringMap& files) {
  if (files.contains(kChatTemplateFile)) return files.at(kChatTemplateFile);
  const auto settings = files.find("tokenizer_config.json");
  return settings == files.end() ? "" : config_text(settings->second, "chat_template");
}

void add_stops(RunSetup& setup, const std::set<int64_t>& stops) {
  StringMap& files = setup.source.files;
  // Without a file of its own, generation takes its special ids from config.json.
  const std::string settings = files.contains(kGenerationFile)
                                   ? files.at(kGenerationFile)
                                   : with_only_keys(files.at(kConfigFile), {"bos_token_id", kEosKey, "pad_token_id"});
  std::vector<int64_t> ids = config_numbers(settings, kEosKey);
  const size_t known = ids.size();
  for (const int64_t stop : stops) {
    if (std::ranges::find(ids, stop) == ids.end()) ids.push_back(stop);
  }
  if (ids.size() == known) return;
  files[kGenerationFile] = with_config_numbers(settings, kEosKey, ids);
  setup.notices.push_back(fmt::format("An export will also stop generating at the token that ends a reply: {}.",
                                      fmt::join(std::span(ids).subspan(known), ", ")));
}

/// For records that have both a text and an example, of which the text was taken.
void note_examples_passed_over(const DataSet& set, RunSetup& setup) {
  for (const TokenFile& file : set.tokens.files()) {
    const std::string key = file.record.empty() ? "" : config_text(file.record, "passed_over");
    if (key.empty()) continue;
    const std::string note = fmt::format(
        R"(The records of {0} have both a text and "{1}", and all of the text is used. For "{1}", give --field none.)",
        set.tokens.name(), key);
    check(setup.options.train_on != "replies" && setup.options.chat_template.empty(), "{}", note);
    setup.notices.push_back(note);
    return;
  }
}

/// The labels that are left after --too-long. Nothing if that would take reading too much of the data.
std::optional<int64_t> labels_in_rows(const DataSet& set, const Packing& packing) {
  constexpr int64_t kMostRead = 1 << 24;
  if (packing.too_long() == 0) return total_of(set, "targets");
  if (packing.tokens() > kMostRead) return std::nullopt;
  int64_t labels = 0;
  std::vector<Packing::Piece> pieces;
  std::vector<int32_t> tokens, targets;
  for (int64_t row = 0; row < packing.rows(); ++row) {
    packing.find(row, std::nullopt, 0, pieces);
    for (const auto& [document, offset, size] : pieces) {
      tokens.resize(size);
      targets.resize(size);
      set.tokens.read_document(document, offset, tokens, targets);
      labels += std::ranges::count_if(targets, [](int32_t target) { return target >= 0; });
    }
  }
  return labels;
}

void check_has_labels(const DataSet& set, const TrainOptions& options) {
  if (!set.tokens.has_documents() || options.too_long != TooLong::cut) return;
  const Packing packing(set.tokens.document_groups(), options.seq, options.too_long);
  check(labels_in_rows(set, packing) != 0,
        "no token of {} has a label once its documents are cut to {}. Raise --seq, or give --too-long split.",
        set.tokens.name(), counted(options.seq, "token"));
}

}  // namespace

int64_t default_seq(const RunSetup& setup) {
  constexpr int64_t kMultiple = 64;  // Kernels work in blocks.
  int64_t seq = 0;
  for (const auto* sets : {&setup.data, &setup.validation}) {
    for (const DataSet& set : *sets) {
      const int64_t fitting = round_up(set.tokens.longest_document() - 1, kMultiple);
      seq = std::max(
          seq, set.tokens.has_documents() ? std::min(fitting, setup.source.config.max_positions) : setup.options.seq);
    }
  }
  return seq > 0 ? seq : setup.options.seq;
}

std::vector<int32_t> document_ends(const RunSetup& setup) {
  std::set<int32_t> ends;
  for (const auto* sets : {&setup.data, &setup.validation}) {
    for (const DataSet& set : *sets) {
      for (const TokenFile& file : set.tokens.files()) {
        if (file.documents) continue;
        std::vector<int64_t> ids;
        if (!file.record.empty()) ids = config_numbers(file.record, "eos");
        if (ids.empty() && !file.is_text) ids = config_numbers(setup.source.files.at(kConfigFile), kEosKey);
        check(!ids.empty(),
              "--mask-documents needs a token that ends each document, and none is known for {}. Give a tokenizer "
              "that has an EOS, or set eos_token_id in the model's config.json.",
              set.tokens.name());
        for (const int64_t id : ids) ends.insert(static_cast<int32_t>(id));
      }
    }
  }
  return {ends.begin(), ends.end()};
}

void adopt_chat_format(RunSetup& setup) {
  const TrainOptions& options = setup.options;
  std::string used = options.chat_template.empty() ? "" : template_in(setup.source.files);
  std::set<int64_t> stops;
  bool trains_on_chats = false;
  for (const auto* sets : {&setup.data, &setup.validation}) {
    for (const DataSet& set : *sets) {
      note_examples_passed_over(set, setup);
      check_has_labels(set, options);
      for (const JsonField& notes : notes_of(set)) {
        check(options.train_on.empty() || options.train_on == notes["train_on"].string(),
              "{} was made with --train-on {}. Make it again with --train-on {}, or leave the option out.",
              set.tokens.name(), notes["train_on"].string(), options.train_on);
        if (sets == &setup.data) {
          for (const JsonField& stop : notes["stops"].elements()) stops.insert(stop.integer(0, INT32_MAX));
        }
        if (!notes["chat_template"]) continue;
        trains_on_chats |= sets == &setup.data;
        if (used.empty()) used = notes["chat_template"].string();
        check(is_same_template(used, notes["chat_template"].string()),
              "{} was made with another chat template than {}. Make it again with that one.", set.tokens.name(),
              options.chat_template.empty() ? "the data before it" : options.chat_template);
      }
    }
  }
  if (!options.trains()) return;
  if (trains_on_chats && !is_same_template(used, template_in(setup.source.files))) {
    setup.source.files[kChatTemplateFile] = used;
    setup.notices.emplace_back("An export will have the chat template that the data was made with.");
  }
  if (trains_on_chats && stops.empty())
    setup.notices.emplace_back("No reply ends with a special token, so the model won't learn where to stop.");
  add_stops(setup, stops);
}

std::vector<std::string> describe_documents(const DataSet& set, const TrainOptions& options) {
  const TokenStream& tokens = set.tokens;
  const Packing packing(tokens.document_groups(), options.seq, options.too_long);
  const double filled = static_cast<double>(packing.tokens()) / static_cast<double>(packing.rows() * options.seq);
  std::vector<std::string> lines{fmt::format(
      "{}: {} of up to {} tokens, {} tokens in all and {} with a label, in {} that {} {:.1f}% full", tokens.name(),
      counted(tokens.documents(), "document"), tokens.longest_document(), tokens.size(), total_of(set, "targets"),
      counted(packing.rows(), "row"), packing.rows() == 1 ? "is" : "are", 100 * filled)};
  if (packing.too_long() > 0) {
    const TooLong fate = options.too_long;
    const std::optional<int64_t> labels = fate == TooLong::split ? std::nullopt : labels_in_rows(set, packing);
    lines.push_back(fmt::format("Documents that are longer than a row, and are {}: {}.{}",
                                fate == TooLong::split ? "split"
                                : fate == TooLong::cut ? "cut"
                                                       : "dropped",
                                packing.too_long(),
                                labels ? fmt::format(" That leaves {} with a label.", counted(*labels, "token")) : ""));
  }
  if (const int64_t left_out = total_of(set, "left_out"); left_out > 0)
    lines.push_back(fmt::format("Documents that have no label, and are left out: {}.", left_out));
  if (const int64_t lost = total_of(set, "reasoning_left_out"); lost > 0) {
    lines.push_back(
        fmt::format("Replies whose reasoning the chat template leaves out: {}. To train on it, give --chat-template a "
                    "template that "
                    "keeps it.",
                    lost));
  }
  return lines;
}

std::string sample_of(const DataSet& set) { return notes_of(set).at(0)["sample"].string(); }

}  // namespace weft::cli
