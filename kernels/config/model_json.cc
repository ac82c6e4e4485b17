#include "kernels/config/model_json.h"

#include <absl/strings/escaping.h>
#include <absl/strings/str_split.h>
#include <rapidjson/encodedstream.h>
#include <rapidjson/error/en.h>
#include <rapidjson/memorystream.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "kernels/status.h"

namespace moeroute::kernels {
namespace {

using rapidjson::Value;

// Python's json module writes NaN and Infinity; people add comments and trailing commas.
constexpr unsigned kParseFlags = rapidjson::kParseIterativeFlag | rapidjson::kParseNanAndInfFlag |
                                 rapidjson::kParseFullPrecisionFlag |
                                 rapidjson::kParseTrailingCommasFlag |
                                 rapidjson::kParseCommentsFlag;

std::string TextOf(const Value& value) { return {value.GetString(), value.GetStringLength()}; }

std::string Describe(const Value& value) {
  if (value.IsString())
    return absl::StrCat("\"", absl::CHexEscape(TextOf(value).substr(0, 60)), "\"");
  if (value.IsNumber()) return absl::StrCat(value.GetDouble());
  if (value.IsBool()) return value.GetBool() ? "true" : "false";
  if (value.IsNull()) return "null";
  return value.IsArray() ? "a list" : "an object";
}

// Under what a multimodal model keeps it.
constexpr std::array kLanguageModel = {"text_config",    "llm_config", "language_config",
                                       "thinker_config", "config",     "text"};

// Of repeated names the last counts, as in Python.
const Value::Member* MemberOf(const Value& object, const char* name) {
  const Value::Member* last = nullptr;
  for (const auto& member : object.GetObject()) {
    if (member.name == name) last = &member;
  }
  return last;
}

std::optional<int64_t> WholeNumber(const Value& value) {
  const double number = value.IsNumber() ? value.GetDouble() : NAN;
  if (number != std::floor(number) || std::abs(number) > 1e15) return std::nullopt;
  return static_cast<int64_t>(number);
}

}  // namespace

ModelJson::ModelJson(std::string_view text) {
  rapidjson::MemoryStream bytes(text.data(), text.size());
  rapidjson::AutoUTFInputStream<unsigned, rapidjson::MemoryStream> stream(bytes);
  document_.ParseStream<kParseFlags, rapidjson::AutoUTF<unsigned>>(stream);
  if (document_.HasParseError()) {
    const std::string_view before = text.substr(0, document_.GetErrorOffset());
    Refuse(Invalid("not valid JSON at line %d: %s", 1 + std::ranges::count(before, '\n'),
                   rapidjson::GetParseError_En(document_.GetParseError())));
    return;
  }
  if (!document_.IsObject()) {
    Refuse(Invalid("the file must hold a JSON object, got %s", Describe(document_)));
    return;
  }
  Enter(document_);
}

void ModelJson::Enter(const Value& model) {
  const auto inner = [&](Spellings names) -> const Value* {
    const Value::Member* const member = Find(names);
    return member != nullptr && member->value.IsObject() ? &member->value : nullptr;
  };
  for (const Value* scope = &model; scope != nullptr; scope = inner(kLanguageModel)) {
    scopes_ = {scope};
    if (std::string type = Text({"model_type"}, ""); !type.empty())
      types_.push_back(std::move(type));
  }
  std::ranges::reverse(types_);
  if (const Value* const part = inner({"ffn_config", "moe"})) scopes_.insert(scopes_.begin(), part);
}

const Value::Member* ModelJson::Find(Spellings names) const {
  for (const Value* scope : scopes_) {
    for (const char* name : names) {
      const Value::Member* const member = MemberOf(*scope, name);
      if (member != nullptr && !member->value.IsNull()) return member;
    }
  }
  return nullptr;
}

bool ModelJson::HasList(const char* name) const {
  const Value::Member* const member = Find({name});
  return member != nullptr && member->value.IsArray();
}

bool ModelJson::HasNull(const char* name) const {
  return !Has({name}) && std::ranges::any_of(scopes_, [name](const Value* scope) {
    return MemberOf(*scope, name) != nullptr;
  });
}

std::string ModelJson::Spelling(Spellings names) const {
  const Value::Member* const member = Find(names);
  return member != nullptr ? TextOf(member->name) : names.front();
}

template <class T, class Convert>
T ModelJson::Read(Spellings names, const std::optional<T>& fallback, std::string_view kind,
                  Convert convert) {
  const Value::Member* member = Find(names);
  if (member == nullptr) {
    if (!fallback) Refuse(Invalid("%s must be %s, but is missing", *names.begin(), kind));
    return fallback.value_or(T{});
  }
  const std::optional<T> value = convert(member->value);
  if (!value) {
    Refuse(Invalid("%s must be %s, got %s", TextOf(member->name), kind, Describe(member->value)));
  }
  return value.value_or(T{});
}

int64_t ModelJson::Integer(Spellings names, std::optional<int64_t> fallback) {
  return Read(names, fallback, "a whole number", [&](const Value& value) {
    if (!value.IsArray() || value.Empty()) return WholeNumber(value);
    const std::optional<int64_t> number = WholeNumber(
        value.Begin()[std::clamp<int64_t>(list_index_.value_or(0), 0, value.Size() - 1)]);
    const auto differs = [&](const Value& other) { return WholeNumber(other) != number; };
    if (!list_index_ && std::any_of(value.Begin(), value.End(), differs))
      Refuse(Invalid("layer must be given, since %s differs by layer, got none", Spelling(names)));
    return number;
  });
}

double ModelJson::Number(Spellings names, std::optional<double> fallback) {
  return Read(names, fallback, "a number", [](const Value& value) {
    return value.IsNumber() ? std::optional(value.GetDouble()) : std::nullopt;
  });
}

bool ModelJson::Flag(Spellings names, std::optional<bool> fallback) {
  return Read(names, fallback, "true or false", [](const Value& value) {
    return value.IsBool() ? std::optional(value.GetBool()) : std::nullopt;
  });
}

std::string ModelJson::Text(Spellings names, const std::optional<std::string>& fallback) {
  return Read(names, fallback, "a string", [](const Value& value) {
    return value.IsString() ? std::optional(TextOf(value)) : std::nullopt;
  });
}

std::vector<std::string> ModelJson::List(Spellings names) {
  using Items = std::vector<std::string>;
  return Read<Items>(names, Items(), "a list", [](const Value& value) -> std::optional<Items> {
    if (value.IsString())
      return Items(absl::StrSplit(TextOf(value), absl::ByAnyChar(", "), absl::SkipEmpty()));
    if (!value.IsArray()) return std::nullopt;
    Items items;
    for (const Value& item : value.GetArray()) {
      items.push_back(item.IsString() ? TextOf(item) : Describe(item));
    }
    return items;
  });
}

std::vector<std::string> ModelJson::FieldNames() const {
  std::vector<std::string> names;
  for (const Value* scope : scopes_) {
    for (const auto& member : scope->GetObject()) {
      if (!member.value.IsNull()) names.push_back(TextOf(member.name));
    }
  }
  return names;
}

}  // namespace moeroute::kernels
