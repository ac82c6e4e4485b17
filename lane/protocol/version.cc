#include "lane/protocol/version.h"

#include <absl/crc/crc32c.h>
#include <absl/strings/str_cat.h>

#include "kernels/status.h"
#include "lane/protocol/inputs.h"
#include "lane/protocol/source_digest.h"

namespace moeroute::lane {

uint64_t VersionFor(const kernels::FieldList& fields) {
  std::string table;
  for (const kernels::Field& field : fields)
    absl::StrAppend(&table, field.name, " ", field.role, " ", field.optional_dtype, "\n");
  return kSourceDigest ^ static_cast<uint32_t>(absl::ComputeCrc32c(table));
}

uint64_t LayoutVersion() {
  static const uint64_t kVersion = VersionFor(FieldsOf(Route()));
  return kVersion;
}

absl::Status CheckVersion(std::string_view memory, uint64_t version, std::string_view release) {
  if (version == LayoutVersion()) return absl::OkStatus();
  return Invalid("%s must have version %x, got %x; use a client of %s release", memory,
                 LayoutVersion(), version, release);
}

}  // namespace moeroute::lane
