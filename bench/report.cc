#include "bench/report.h"

#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>
#include <rapidjson/prettywriter.h>
#include <rapidjson/stringbuffer.h>

namespace moeroute::bench {

void Report::Table(const std::string& title, const std::string& corner,
                   std::vector<std::string> columns) {
  absl::PrintF("\n%s\n\n| %-44s |", title, corner);
  for (const std::string& column : columns) absl::PrintF(" %7s |", column);
  absl::PrintF("\n|---|%s\n", absl::StrJoin(std::vector<std::string>(columns.size(), "--:|"), ""));
  tables_.push_back({title, std::move(columns)});
}

void Report::Row(const std::string& name, std::vector<double> values) {
  absl::PrintF("| %-44s |", name);
  for (const double value : values) absl::PrintF(" %7.*f |", value < 100 ? 2 : 0, value);
  absl::PrintF("\n");
  std::fflush(stdout);
  tables_.back().rows.emplace_back(name, std::move(values));
}

std::string Report::Json() const {
  rapidjson::StringBuffer text;
  rapidjson::PrettyWriter<rapidjson::StringBuffer> json(text);
  json.SetMaxDecimalPlaces(3);
  json.StartObject();
  for (const Stored& table : tables_) {
    json.Key(table.title.c_str());
    json.StartObject();
    for (const auto& [name, values] : table.rows) {
      json.Key(name.c_str());
      json.StartObject();
      for (size_t i = 0; i < values.size(); ++i) {
        json.Key(table.columns[i].c_str());
        json.Double(values[i]);
      }
      json.EndObject();
    }
    json.EndObject();
  }
  json.EndObject();
  return text.GetString();
}

}  // namespace moeroute::bench
