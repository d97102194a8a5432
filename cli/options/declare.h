#pragma once

#include <fmt/format.h>

#include <CLI/CLI.hpp>
#include <charconv>
#include <optional>

#include "weft/runtime/dtype.h"

// Declares options by the kind of their values. A run's folder keeps the options of the types FILE and DIR as
// absolute paths.

namespace weft::cli {

/// Unlike CLI::Range, it refuses NaN, and keeps 010 from being read as octal.
template <class Number>
CLI::Validator from_to(Number least, Number most) {
  const auto check = [=](std::string& text) {
    Number value = 0;
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
    if (error != std::errc{} || *end != '\0' || !(value >= least) || value > most) {
      return fmt::format("{} is not a {}number from {} to {}", text, std::is_integral_v<Number> ? "whole " : "", least,
                         most);
    }
    text = fmt::format("{}", value);
    return std::string();
  };
  return {check, ""};
}

template <class Value, class Target>
CLI::Option* add_choice(CLI::App& command, const std::string& name, Target& target,
                        const std::vector<std::pair<std::string, Value>>& choices, const std::string& help) {
  std::vector<std::string> names;
  names.reserve(choices.size());
  for (const auto& choice : choices) names.push_back(choice.first);
  const auto assign = [&target, choices](const std::string& given) {
    for (const auto& [text, value] : choices) {
      if (text == given) target = value;
    }
  };
  return command.add_option_function<std::string>(name, assign, help)
      ->check(CLI::IsMember(names).description(""))
      ->type_name(CLI::detail::join(names, "|"));
}

/// A flag that turns `setting` off. CLI11's own "!--flag" would have the value false when given, and be saved as such.
inline void add_off_flag(CLI::App& command, const std::string& name, bool& setting, const std::string& help) {
  // A flag function would count, and newer releases of CLI11 would then save the flag as a number.
  command.add_option_function<bool>(
             name, [&setting](bool off) { setting = !off; }, help)
      ->expected(0)
      ->take_last()
      ->type_name("");
}

inline void add_dtype(CLI::App& command, std::optional<DType>& dtype, const std::string& help) {
  add_choice<DType>(command, "--dtype", dtype, {{"f32", DType::f32}, {"bf16", DType::bf16}}, help);
}

inline CLI::Option* add_files(CLI::App& command, const std::string& name, std::vector<std::string>& files,
                              const std::string& help) {
  return command.add_option(name, files, help)->type_name("FILE")->take_all();
}

template <class Target>
CLI::Option* add_integer(CLI::App& command, const std::string& name, Target& target, uint64_t least, uint64_t most,
                         const std::string& help) {
  return command.add_option(name, target, help)->transform(from_to(least, most))->type_name("N");
}

template <class Target>
CLI::Option* add_real(CLI::App& command, const std::string& name, Target& target, double least, double most,
                      const std::string& help) {
  return command.add_option(name, target, help)->transform(from_to(least, most))->type_name("X");
}

inline CLI::Option* add_path(CLI::App& command, const std::string& name, std::string& path, const char* kind,
                             const std::string& help) {
  // An unset shell variable mustn't quietly turn saving off.
  const auto not_empty = [](const std::string& text) { return std::string(text.empty() ? "the name is empty" : ""); };
  return command.add_option(name, path, help)->type_name(kind)->check(not_empty);
}

/// An option that `parse` turns into its value. An Error from that is a mistake on the command line.
template <class Target, class Parse>
CLI::Option* add_parsed(CLI::App& command, const std::string& name, Target& target, Parse parse,
                        const std::string& help) {
  const auto assign = [&target, name, parse](const std::string& given) {
    try {
      target = parse(given);
    } catch (const std::runtime_error& error) {
      throw CLI::ValidationError(name, error.what());
    }
  };
  return command.add_option_function<std::string>(name, assign, help);
}

}  // namespace weft::cli
