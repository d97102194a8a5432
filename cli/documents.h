#pragma once

#include "weft/cli/setup.h"

// What a run does for data whose documents it keeps apart: document files, and streams under --mask-documents.

namespace weft::cli {

/// The --seq of a run that gives none: the usual one, or with document files, one that holds the longest document.
int64_t default_seq(const RunSetup& setup);

/// The ids that end the documents of the streams, for --mask-documents.
std::vector<int32_t> document_ends(const RunSetup& setup);

/// Gives the model's files the chat template that its training data was rendered with, and makes generation stop at the
/// tokens that end the replies. Throws if the options or the data sets disagree about how the data was made.
void adopt_chat_format(RunSetup& setup);

/// Lines for the banner, about a set of documents and the rows that they make.
std::vector<std::string> describe_documents(const DataSet& set, const TrainOptions& options);
/// The set's first document, with the tokens that are trained on marked.
std::string sample_of(const DataSet& set);

}  // namespace weft::cli
