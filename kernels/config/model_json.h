#pragma once

#include <absl/status/statusor.h>
#include <absl/types/span.h>
#include <rapidjson/document.h>

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace moeroute::kernels {

// Typed access to a config.json: to the fields of its language model, however deep that lies. A
// field that is null counts as missing. After a missing or mistyped field, status() names it and
// readers return placeholders.
class ModelJson {
 public:
  // The first of these that the file has: releases differ in their spelling.
  using Spellings = absl::Span<const char* const>;

  // Takes UTF-8, UTF-16 or UTF-32, with or without a byte order mark.
  explicit ModelJson(std::string_view text);

  // From the language model's to the whole file's, where they have one.
  const std::vector<std::string>& types() const { return types_; }
  // A whole number may be given as a list. This is the element that counts, or the last if there
  // are fewer. Without one they must all be the same.
  void ReadListsAt(std::optional<int64_t> index) { list_index_ = index; }

  bool Has(Spellings names) const { return Find(names) != nullptr; }
  bool HasList(const char* name) const;
  bool HasNull(const char* name) const;
  // The spelling that the file has, or else the first.
  std::string Spelling(Spellings names) const;
  // Without a fallback the field is required.
  int64_t Integer(Spellings names, std::optional<int64_t> fallback = std::nullopt);
  double Number(Spellings names, std::optional<double> fallback = std::nullopt);
  bool Flag(Spellings names, std::optional<bool> fallback = std::nullopt);
  std::string Text(Spellings names, const std::optional<std::string>& fallback = std::nullopt);
  // A list, or a comma-separated string, with every element as text. Empty if missing.
  std::vector<std::string> List(Spellings names);
  // The names of the fields, for telling a dense model from an unknown one.
  std::vector<std::string> FieldNames() const;

  void Refuse(const absl::Status& reason) { status_.Update(reason); }
  const absl::Status& status() const { return status_; }

 private:
  void Enter(const rapidjson::Value& model);
  const rapidjson::Value::Member* Find(Spellings names) const;
  template <class T, class Convert>
  T Read(Spellings names, const std::optional<T>& fallback, std::string_view kind, Convert convert);

  rapidjson::Document document_;
  std::vector<const rapidjson::Value*> scopes_;  // The part for the experts, if any, comes first.
  std::vector<std::string> types_;
  std::optional<int64_t> list_index_;
  absl::Status status_;
};

}  // namespace moeroute::kernels
