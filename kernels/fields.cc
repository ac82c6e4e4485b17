#include "kernels/fields.h"

#include <absl/functional/overload.h>
#include <absl/strings/str_cat.h>

#include <algorithm>
#include <iterator>

namespace moeroute::kernels {

bool Field::SameAs(const Field& other) const {
  return std::visit(
      absl::Overload{
          [&](EnumPointer mine) { return mine.Get() == std::get<EnumPointer>(other.value).Get(); },
          [](Tensor*) { return false; },
          [&]<class T>(T* mine) { return *mine == *std::get<T*>(other.value); }},
      value);
}

void Field::Assign(const Field& other) const {
  std::visit(
      absl::Overload{[&](EnumPointer mine) { mine.Set(std::get<EnumPointer>(other.value).Get()); },
                     [&]<class T>(T* mine) { *mine = *std::get<T*>(other.value); }},
      value);
}

std::string Field::ToString() const {
  return std::visit(absl::Overload{[](EnumPointer mine) { return NameIn(mine.names, mine.Get()); },
                                   [](Tensor* mine) { return mine->ToString(); },
                                   [](bool* mine) { return std::string(*mine ? "true" : "false"); },
                                   [](auto* mine) { return absl::StrCat(*mine); }},
                    value);
}

const Field* FieldList::Find(std::string_view name) const {
  const auto* found = std::ranges::find(*this, name, &Field::name);
  return found == end() ? nullptr : found;
}

FieldList FieldList::GivenTensors() const {
  FieldList given;
  std::ranges::copy_if(*this, std::back_inserter(given), [](const Field& field) {
    return field.role != Role::kParameter && field.tensor().given();
  });
  return given;
}

}  // namespace moeroute::kernels
