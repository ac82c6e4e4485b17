#include "kernels/config/router_config.h"

#include <filesystem>
#include <fstream>

#include "kernels/config/model_json.h"
#include "kernels/config/read_router.h"
#include "kernels/printable.h"
#include "kernels/topk/selection.h"

namespace moeroute {
namespace {

constexpr uintmax_t kMaxFileBytes = 16 << 20;

absl::StatusOr<std::string> ReadFile(const std::filesystem::path& path) {
  std::error_code error;
  const uintmax_t size = std::filesystem::file_size(path, error);
  if (error) return absl::ErrnoToStatus(error.value(), "cannot read the file");
  if (size > kMaxFileBytes) {
    return Invalid("a config.json must have at most %d bytes, got %d", kMaxFileBytes, size);
  }
  std::string text(size, '\0');
  std::ifstream file(path, std::ios::binary);
  if (!file.read(text.data(), std::ssize(text))) {
    return absl::ErrnoToStatus(errno, "cannot read the file");
  }
  return text;
}

}  // namespace

absl::StatusOr<RouterConfig> RouterConfig::FromJson(std::string_view json,
                                                    std::optional<int64_t> layer) {
  kernels::ModelJson model(json);
  const RouterConfig config = kernels::ReadRouter(model, layer);
  RETURN_IF_ERROR(model.status());
  kernels::Checker check(kernels::Checker::Tables::kTrust);
  kernels::CheckRouterConfig(config, kernels::IsGrouped(config), "the model's ", check);
  RETURN_IF_ERROR(check.status());
  return config;
}

absl::StatusOr<RouterConfig> RouterConfig::FromFile(const std::string& path,
                                                    std::optional<int64_t> layer) {
  std::filesystem::path file = path;
  std::error_code ignored;
  if (std::filesystem::is_directory(file, ignored)) file /= "config.json";
  const absl::StatusOr<std::string> text = ReadFile(file);
  absl::StatusOr<RouterConfig> config = text.ok() ? FromJson(*text, layer) : text.status();
  RETURN_IF_ERROR(Printable(Prefixed(file.string() + ": ", config.status())));
  return config;
}

}  // namespace moeroute
