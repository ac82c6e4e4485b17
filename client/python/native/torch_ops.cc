#include "client/python/native/torch_ops.h"

#include <absl/strings/escaping.h>
#include <absl/strings/str_join.h>

#include <algorithm>
#include <bit>

#include "client/python/native/torch_abi.h"
#include "kernels/engine/backend.h"
#include "kernels/engine/call.h"
#include "kernels/select/stage.h"
#include "kernels/status.h"

namespace moeroute::python {
namespace {

using kernels::EnumPointer;
using kernels::Field;
using Value = TorchAbi::Value;

constexpr int kMaxOps = 32;

// A TorchOp whose names have been looked up. A field is its place in FieldsOf(), or -1.
struct Resolved {
  struct Argument {
    int field;
    bool optional;
    bool is_tensor;
    bool is_string;
  };
  struct Derived {
    int field;
    int argument;
    int dimension;
  };

  kernels::Operator blank;
  std::vector<Argument> arguments;
  std::vector<Derived> derived;
  std::vector<int> results;
  kernels::PipelineEdit edit = nullptr;
};

void SelectAsVllm(kernels::Pipeline& pipeline) {
  kernels::SelectArgs& select = pipeline.Find<kernels::SelectStage>()->args;
  select.zeroes_padding = true;
  // For more experts it has its kernel for several groups.
  if (select.grouped && select.groups == 1 && select.experts <= 1024) {
    select.grouped = false;
    select.masks_non_finite = true;
  }
}

std::array<const Resolved*, kMaxOps> resolved_ops;

using TorchCall = Call<TorchAbi>;

void Set(const Field& field, Value value) {
  if (auto* const* number = std::get_if<int64_t*>(&field.value))
    **number = static_cast<int64_t>(value);
  if (auto* const* real = std::get_if<double*>(&field.value)) **real = std::bit_cast<double>(value);
  if (auto* const* flag = std::get_if<bool*>(&field.value)) **flag = (value & 0xFF) != 0;
  if (const auto* choice = std::get_if<EnumPointer>(&field.value))
    choice->Set(static_cast<int32_t>(std::min<Value>(value, INT32_MAX)));
}

absl::Status Take(const Resolved::Argument& argument, Value boxed, TorchCall& call) {
  const std::optional<Value> value = argument.optional ? TorchAbi::TakeOptional(boxed) : boxed;
  if (!value) return absl::OkStatus();
  TorchAbi::Array array(argument.is_tensor ? std::bit_cast<void*>(*value) : nullptr);
  if (argument.field < 0) {
    ASSIGN_OR_RETURN(Tensor view, TorchAbi::View("like", array, Use::kReadRows));
    call.GiveLike(std::move(array), std::move(view));
    return absl::OkStatus();
  }
  const Field& field = call.fields()[argument.field];
  if (array) return call.Give(field, std::move(array));
  if (!argument.is_string) {
    Set(field, *value);
    return absl::OkStatus();
  }
  const std::string text = TorchAbi::TakeString(*value);
  const kernels::Names names = std::get<EnumPointer>(field.value).names;
  const auto found = std::ranges::find(names, text);
  if (found == names.end()) {
    return Invalid("%s must be one of (%s), got \"%s\"", field.name, absl::StrJoin(names, ", "),
                   absl::CHexEscape(text.substr(0, 80)));
  }
  Set(field, found - names.begin());
  return absl::OkStatus();
}

absl::Status RunBoxed(const Resolved& resolved, Value* stack) {
  TorchCall call(resolved.blank);
  const kernels::FieldList& fields = call.fields();
  absl::Status status;
  // Every argument is taken, even after a bad one.
  for (size_t i = 0; i < resolved.arguments.size(); ++i)
    status.Update(Take(resolved.arguments[i], stack[i], call));
  RETURN_IF_ERROR(status);
  for (const auto [place, argument, dimension] : resolved.derived) {
    const int field = resolved.arguments[argument].field;
    const Tensor& source = field < 0 ? call.like() : fields[field].tensor();
    if (source.given())
      Set(fields[place],
          dimension < 0 ? static_cast<int64_t>(source.dtype) : source.shape[dimension]);
  }
  // A route's expert count was derived from the width of its logits, which may have more.
  if (auto* const route = std::get_if<Route>(&call.op()))
    route->config.num_experts -= std::max<int64_t>(route->config.num_shared_logits, 0);
  const CallOptions options = call.options();
  // torch's graphs share their temporary memory. The engine would keep a block for each, and vLLM
  // captures thousands.
  const auto lend = [&](size_t bytes) -> absl::StatusOr<std::shared_ptr<void>> {
    Tensor room =
        Tensor::Vector(DType::kUint8, static_cast<int64_t>(bytes), nullptr, options.device);
    ASSIGN_OR_RETURN(TorchAbi::Array array, TorchAbi::Make(nullptr, "scratch", room));
    return std::shared_ptr<void>(std::shared_ptr<void>(std::move(array)), room.data);
  };
  RETURN_IF_ERROR(kernels::Run(call.op(), options, lend, resolved.edit));
  for (const int result : resolved.results) {
    if (call.array(fields[result])) continue;
    const Tensor none = Tensor::Vector(DType::kInt32, 0, nullptr, options.device);
    RETURN_IF_ERROR(options.allocate(fields[result].name, none).status());
  }
  for (const int result : resolved.results)
    *stack++ = std::bit_cast<Value>(call.array(fields[result]).release());
  return absl::OkStatus();
}

// Returns why it failed, or null. Nothing is left to destroy when torch then throws.
const char* Run(const Resolved& resolved, Value* stack) {
  const absl::Status status = RunBoxed(resolved, stack);
  if (status.ok()) return nullptr;
  thread_local std::string message;
  return message.assign(status.message()).c_str();
}

// torch gives a kernel no context, so each operator has a function of its own.
template <int kIndex>
void Kernel(Value* stack, uint64_t /*arguments*/, uint64_t /*results*/) {
  if (const char* failure = Run(*resolved_ops[kIndex], stack)) TorchAbi::Fail(failure);
}

constexpr auto kKernels = []<int... kIndex>(std::integer_sequence<int, kIndex...>) {
  return std::array{Kernel<kIndex>...};
}(std::make_integer_sequence<int, kMaxOps>());

}  // namespace

absl::Status ImplementTorchOp(const std::string& library, const TorchOp& op) {
  auto* const slot = std::ranges::find(resolved_ops, nullptr);
  if (slot == resolved_ops.end()) return absl::InternalError("no room for the operator " + op.name);
  auto resolved = std::make_unique<Resolved>();
  RETURN_IF_ERROR(TorchAbi::Open(library));
  ASSIGN_OR_RETURN(resolved->blank, kernels::OperatorNamed(op.operation));
  const kernels::FieldList fields = kernels::FieldsOf(resolved->blank);
  absl::Status status;
  const auto place_of = [&](const std::string& name) {
    const Field* const field = fields.Find(name);
    if (field != nullptr) return static_cast<int>(field - fields.data());
    if (!name.empty()) status = absl::InternalError(op.operation + " has no field " + name);
    return -1;
  };
  for (const auto& [field, type] : op.arguments) {
    resolved->arguments.push_back({place_of(field), type.ends_with('?'), type.starts_with("Tensor"),
                                   type.starts_with("str")});
  }
  for (const auto& [field, argument, dimension] : op.derived)
    resolved->derived.push_back({place_of(field), argument, dimension});
  for (const std::string& field : op.results) resolved->results.push_back(place_of(field));
  RETURN_IF_ERROR(status);
  if (op.as_vllm) resolved->edit = SelectAsVllm;
  *slot = resolved.release();
  return TorchAbi::Implement(op.name, kKernels[slot - resolved_ops.begin()]);
}

}  // namespace moeroute::python
