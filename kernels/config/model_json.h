#pragma once

#include <absl/status/statusor.h>
#include <rapidjson/document.h>

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace moeroute::kernels {

// Typed access to a config.json: to its text_config, if it has one. A field that is null counts as
// missing. After a missing or mistyped field, status() names it and readers return placeholders.
class ModelJson {
 public:
  // The first of these that the file has: releases differ in their spelling.
  using Spellings = std::initializer_list<const char*>;

  // Takes UTF-8, UTF-16 or UTF-32, with or without a byte order mark.
  explicit ModelJson(std::string_view text);

  bool Has(const char* name) const { return Find({name}) != nullptr; }
  // Without a fallback the field is required.
  int64_t Integer(Spellings names, std::optional<int64_t> fallback = std::nullopt);
  double Number(Spellings names, std::optional<double> fallback = std::nullopt);
  bool Flag(Spellings names, std::optional<bool> fallback = std::nullopt);
  std::string Text(Spellings names, const std::optional<std::string>& fallback = std::nullopt);
  // A list, or a comma-separated string, with every element as text. Empty if missing.
  std::vector<std::string> List(const char* name);
  // The names of the fields, for telling a dense model from an unknown one.
  std::vector<std::string> FieldNames() const;

  void Refuse(const absl::Status& reason) { status_.Update(reason); }
  const absl::Status& status() const { return status_; }

 private:
  const rapidjson::Value::Member* Find(Spellings names) const;
  template <class T, class Convert>
  T Read(Spellings names, const std::optional<T>& fallback, std::string_view kind, Convert convert);

  rapidjson::Document document_;
  const rapidjson::Value* fields_ = nullptr;
  absl::Status status_;
};

}  // namespace moeroute::kernels
