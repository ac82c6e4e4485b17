#include "server/logging.h"

#include <absl/log/globals.h>
#include <absl/log/initialize.h>
#include <absl/log/log_sink.h>
#include <absl/log/log_sink_registry.h>
#include <absl/strings/ascii.h>
#include <absl/strings/escaping.h>
#include <absl/strings/str_cat.h>
#include <poll.h>
#include <rapidjson/stringbuffer.h>
#include <rapidjson/writer.h>
#include <spdlog/pattern_formatter.h>
#include <spdlog/sinks/stdout_color_sinks.h>
#include <spdlog/spdlog.h>
#include <unistd.h>

#include <mutex>
#include <utility>

#include "kernels/status.h"
#include "lane/server/logger.h"

namespace moeroute::server {
namespace {

// A record's message in printable ASCII, and for JSON as a string.
class Message : public spdlog::custom_flag_formatter {
 public:
  explicit Message(bool json) : json_(json) {}

  void format(const spdlog::details::log_msg& record, const std::tm& /*time*/,
              spdlog::memory_buf_t& line) override {
    std::string text;
    for (const char& byte : record.payload)
      text += absl::ascii_isprint(byte) ? std::string(1, byte) : absl::CHexEscape({&byte, 1});
    if (!json_) return line.append(text);
    rapidjson::StringBuffer quoted;
    rapidjson::Writer(quoted).String(text.c_str());
    line.append(std::string_view(quoted.GetString()));
  }

  std::unique_ptr<custom_flag_formatter> clone() const override {
    return std::make_unique<Message>(json_);
  }

 private:
  bool json_;
};

// A reader that stalls would otherwise stall each thread that logs.
class StdoutUnlessFull : public spdlog::sinks::stdout_color_sink_mt {
 public:
  void log(const spdlog::details::log_msg& record) override {
    const std::lock_guard lock(mutex_);
    if (pollfd out = {STDOUT_FILENO, POLLOUT, 0}; poll(&out, 1, 0) == 0) {
      ++dropped_;
      return;
    }
    if (dropped_ > 0) {
      ansicolor_sink::log({record.logger_name, spdlog::level::warn,
                           absl::StrCat("the log dropped ", std::exchange(dropped_, 0),
                                        " lines while its reader was behind")});
    }
    ansicolor_sink::log(record);
  }

 private:
  std::mutex mutex_;
  int64_t dropped_ = 0;
};

class FromAbseil : public absl::LogSink {
 public:
  void Send(const absl::LogEntry& entry) override {
    Logger().log(entry.log_severity() >= absl::LogSeverity::kError ? spdlog::level::err
                                                                   : spdlog::level::debug,
                 "{}", entry.text_message());
  }
};

}  // namespace

absl::Status SetUpLogging(std::string_view format, const std::string& level) {
  if (format != "text" && format != "json")
    return Invalid("log_format must be text or json, got \"%s\"", absl::CHexEscape(format));
  auto formatter = std::make_unique<spdlog::pattern_formatter>();
  formatter->add_flag<Message>('*', format == "json")
      .set_pattern(format == "json" ? R"({"time":"%Y-%m-%dT%T.%f%z","level":"%l","message":%*})"
                                    : "%Y-%m-%dT%T.%e%z %^%l%$ %*");
  Logger().sinks() = {std::make_shared<StdoutUnlessFull>()};
  spdlog::set_formatter(std::move(formatter));
  if (spdlog::level::from_str(level) == spdlog::level::off) {
    return Invalid("log_level must be debug, info, warning or error, got \"%s\"",
                   absl::CHexEscape(level));
  }
  spdlog::set_level(spdlog::level::from_str(level));
  spdlog::flush_on(spdlog::level::trace);
  absl::InitializeLog();
  absl::SetStderrThreshold(absl::LogSeverity::kFatal);
  absl::AddLogSink(new FromAbseil);
  return absl::OkStatus();
}

}  // namespace moeroute::server
