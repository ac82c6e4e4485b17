#include "kernels/engine/plan.h"

#include <algorithm>

#include "kernels/cuda/runtime.h"
#include "kernels/engine/call.h"
#include "kernels/engine/replica_table.h"
#include "kernels/engine/tensor_memory.h"
#include "kernels/size_limits.h"

namespace moeroute::kernels {
namespace {

// Balanced has no input to take its row count from.
bool IsFixed(const Field& field) {
  return field.role == Role::kParameter && field.name != "num_tokens";
}

absl::Status CheckInput(const Field& given, const Field& own) {
  const Tensor& planned = own.tensor();
  const Tensor& tensor = given.tensor();
  // Vectors (masks and token ids) and optional inputs may be of any dtype that the operator takes.
  if (!tensor.given() || planned.rank != 2 || own.optional_dtype != DType::kNone ||
      (tensor.dtype == planned.dtype && tensor.columns() == planned.columns())) {
    return absl::OkStatus();
  }
  return Invalid("%s must have the plan's dtype and columns (%s, %d), got %s", given.name,
                 NameOf(planned.dtype), planned.columns(), tensor.ToString());
}

absl::Status CheckTables(Operator& op) {
  return CheckCall(op, FieldsOf(op).GivenTensors(), Checker::Tables::kCheckAll).status();
}

constexpr int64_t kPackedRow = 256;  // Divides SlotBytes().

// A call's constants, which are in host memory, one after another.
absl::StatusOr<Tensor> PackConstants(Operator& op) {
  const FieldList tensors = FieldsOf(op).GivenTensors();
  int64_t bytes = 0;
  for (const Field& field : tensors)
    bytes += field.role == Role::kConstant ? SlotBytes(field.tensor()) : 0;
  ASSIGN_OR_RETURN(
      Tensor packed,
      Allocate(Tensor::Matrix(DType::kUint8, bytes / kPackedRow, kPackedRow), Device::Cpu()));
  char* next = packed.as<char>();
  for (const Field& field : tensors) {
    if (field.role != Role::kConstant) continue;
    RETURN_IF_ERROR(Copy(field.tensor(), DenseAt(field.tensor(), next, Device::Cpu()), nullptr));
    next += SlotBytes(field.tensor());
  }
  return packed;
}

}  // namespace

Plan::Plan(Operator prototype, PipelineEdit edit)
    : prototype_(std::move(prototype)),
      has_gate_(FieldsOf(prototype_).GivenTensors().Find("gate_weight") != nullptr),
      edit_(edit) {}

absl::StatusOr<std::shared_ptr<Plan>> Plan::Create(Operator prototype, Stream stream,
                                                   PipelineEdit edit) {
  RETURN_IF_ERROR(PlaceInOrder(prototype));
  const FieldList tensors = FieldsOf(prototype).GivenTensors();
  RETURN_IF_ERROR(CheckCall(prototype, tensors, Checker::Tables::kTrust).status());
  for (const Field& field : tensors) {
    Tensor& tensor = field.tensor();
    if (field.role == Role::kConstant) {
      ASSIGN_OR_RETURN(tensor, Clone(tensor, Device::Cpu(), stream));
    } else if (field.role == Role::kOutput || field.name == "live_rows") {
      tensor = {};
    } else {
      tensor = DenseAt(tensor, nullptr, Device::Cpu());
      tensor.shape[0] = 0;
    }
  }
  RETURN_IF_ERROR(CheckTables(prototype));
  RETURN_IF_ERROR(FitReplicas(prototype, PlannedWidth(prototype)));
  return std::shared_ptr<Plan>(new Plan(std::move(prototype), edit));
}

int64_t Plan::ConstantBytes(Operator prototype) {
  PlaceInOrder(prototype).IgnoreError();  // Create() refuses it.
  int64_t bytes = 0;
  for (const Field& field : FieldsOf(prototype).GivenTensors()) {
    if (field.role == Role::kConstant) bytes += DenseBytes(AsPlanned(prototype, field));
  }
  return bytes;
}

absl::Status Plan::CheckParameters(Operator& call) {
  if (call.index() != prototype_.index()) {
    return Invalid("the call must be the plan's operator (%s), got %s", NameOfOperator(prototype_),
                   NameOfOperator(call));
  }
  Operator blank = std::visit([]<class Op>(const Op&) { return Operator(Op()); }, call);
  const FieldList given = FieldsOf(call);
  const auto first_change_from = [&](const FieldList& others) {
    return std::ranges::mismatch(given, others, [](const Field& mine, const Field& other) {
      return !IsFixed(mine) || mine.SameAs(other);
    });
  };
  if (first_change_from(FieldsOf(blank)).in1 == given.end()) return absl::OkStatus();
  const FieldList planned = FieldsOf(prototype_);
  const auto [changed, original] = first_change_from(planned);
  if (changed == given.end()) return absl::OkStatus();
  return Invalid("%s must be the plan's (%s), got %s", changed->name, original->ToString(),
                 changed->ToString());
}

absl::Status Plan::BindLocked(Operator& call) {
  RETURN_IF_ERROR(CheckParameters(call));
  const FieldList given = FieldsOf(call);
  const FieldList planned = FieldsOf(prototype_);
  for (size_t i = 0; i < given.size(); ++i) {
    const Field& field = given[i];
    if (field.role == Role::kConstant && field.tensor().given()) {
      return Invalid("%s must not be given with a plan, which has its own (update that), got %s",
                     field.name, field.ToString());
    }
    if (field.role == Role::kConstant || IsFixed(field)) {
      field.Assign(planned[i]);
    } else if (field.role != Role::kParameter) {
      RETURN_IF_ERROR(CheckInput(field, planned[i]));
    }
  }
  return absl::OkStatus();
}

absl::Status Plan::Bind(Operator& call) {
  const std::shared_lock lock(mutex_);
  return BindLocked(call);
}

absl::Status Plan::UseCopies(Device gpu, Operator& call) {
  ASSIGN_OR_RETURN(Backend* const backend, Backend::For(gpu));
  const std::lock_guard lock(copies_mutex_);
  if (!copies_.contains(gpu.cuda_ordinal)) {
    ASSIGN_OR_RETURN(const Tensor packed, PackConstants(call));
    ASSIGN_OR_RETURN(const Tensor copy, backend->Upload(packed));
    copies_[gpu.cuda_ordinal] = copy;
  }
  char* next = copies_[gpu.cuda_ordinal].as<char>();
  for (const Field& field : FieldsOf(call).GivenTensors()) {
    if (field.role != Role::kConstant) continue;
    field.tensor() = DenseAt(field.tensor(), next, gpu);
    next += SlotBytes(field.tensor());
  }
  return absl::OkStatus();
}

absl::StatusOr<Device> Plan::Prepare(Operator& call, const CallOptions& options) {
  ASSIGN_OR_RETURN(const Device device, PrepareCall(call, options, Checker::Tables::kTrust));
  if (device.is_cuda()) RETURN_IF_ERROR(UseCopies(device, call));
  return device;
}

absl::StatusOr<Device> Plan::Run(Operator& call, const CallOptions& options, bool wait) {
  const std::shared_lock lock(mutex_);
  RETURN_IF_ERROR(BindLocked(call));
  ASSIGN_OR_RETURN(const Device device, Prepare(call, options));
  ASSIGN_OR_RETURN(Backend* const backend, Backend::For(device));
  RETURN_IF_ERROR(backend->Run(call, {.stream = options.stream, .edit = edit_}));
  if (wait) RETURN_IF_ERROR(Synchronize(device, options.stream));
  return device;
}

absl::Status Plan::LowerLocked(const Route& call, LoweredCall& lowered) {
  if (lowered.version == version_) return absl::OkStatus();
  Operator bound = call;
  RETURN_IF_ERROR(BindLocked(bound));
  if (lowered.block_size) std::get<Route>(bound).block_size = *lowered.block_size;
  ASSIGN_OR_RETURN(const Device device, Prepare(bound, {}));
  ASSIGN_OR_RETURN(lowered.backend, Backend::For(device));
  ASSIGN_OR_RETURN(lowered.pipeline, lowered.backend->PipelineOf(bound, edit_));
  lowered.version = version_;
  return absl::OkStatus();
}

absl::Status Plan::Lower(const Route& call, LoweredCall& lowered) {
  const std::shared_lock lock(mutex_);
  return LowerLocked(call, lowered);
}

absl::Status Plan::Repeat(const Route& call, LoweredCall& lowered, const RunOptions& options) {
  const std::shared_lock lock(mutex_);
  RETURN_IF_ERROR(LowerLocked(call, lowered));
  return lowered.backend->Launch(lowered.pipeline, options);
}

absl::Status Plan::LoadOnto(Device device) {
  if (!device.is_cuda()) return absl::OkStatus();
  const std::shared_lock lock(mutex_);
  Operator call = prototype_;
  // Lowering needs the outputs' shapes, but not their memory.
  const auto shape_only = [](std::string_view /*name*/, const Tensor& shape) { return shape; };
  RETURN_IF_ERROR(PrepareCall(call, {.allocate = shape_only}, Checker::Tables::kTrust).status());
  RETURN_IF_ERROR(UseCopies(device, call));
  ASSIGN_OR_RETURN(Backend* const backend, Backend::For(device));
  return backend->PipelineOf(call, edit_).status();
}

absl::Status Plan::Update(Operator changes, Stream stream, const Streams& streams) {
  const std::lock_guard lock(mutex_);
  RETURN_IF_ERROR(CheckParameters(changes));
  Operator updated = prototype_;
  const FieldList fields = FieldsOf(updated);
  const FieldList changed = FieldsOf(changes).GivenTensors();
  for (const Field& field : changed) {
    const Tensor& fresh = field.tensor();
    Tensor& kept = fields.Find(field.name)->tensor();
    if (field.role != Role::kConstant || !kept.given()) {
      return Invalid("an update must have only constants that the plan has, got %s", field.name);
    }
    // The operator's own rules tell whether a row will do for a vector.
    const bool is_alike = fresh.dtype == kept.dtype && fresh.size() == kept.size() &&
                          (fresh.rank != kept.rank || fresh.rows() == kept.rows());
    if (!is_alike && !IsPlacementFor(field, kept)) {
      return Invalid("%s must keep the plan's dtype and shape (%s), got %s", field.name,
                     kept.ToString(), fresh.ToString());
    }
    RETURN_IF_ERROR(CheckTensor(field));
    if (fresh.columns() > kMaxExperts && IsPlacementFor(field, kept)) {
      return Invalid("%s must have at most %d columns, got %d", field.name, kMaxExperts,
                     fresh.columns());
    }
    ASSIGN_OR_RETURN(kept, Clone(fresh, Device::Cpu(), stream));
  }
  RETURN_IF_ERROR(CheckTables(updated));
  RETURN_IF_ERROR(FitReplicas(updated, PlannedWidth(prototype_)));
  ASSIGN_OR_RETURN(const Tensor packed, PackConstants(updated));
  for (const auto& [ordinal, copy] : copies_) {
    Stream order = streams.contains(ordinal) ? streams.at(ordinal) : stream;
    RETURN_IF_ERROR(RefuseCapture(copy.device, order, "updating a plan"));
    // A copy that waited for the stream would hold up an embedded server.
    RETURN_IF_ERROR(Synchronize(copy.device, order));
    RETURN_IF_ERROR(Copy(packed, copy, order));
    RETURN_IF_ERROR(Synchronize(copy.device, order));
  }
  prototype_ = std::move(updated);
  ++version_;
  return absl::OkStatus();
}

Operator Plan::Prototype() {
  const std::shared_lock lock(mutex_);
  return prototype_;
}

Operator Plan::Constants() {
  Operator op = Prototype();
  for (const Field& field : FieldsOf(op).GivenTensors()) {
    if (field.role != Role::kConstant) field.tensor() = {};
  }
  return op;
}

}  // namespace moeroute::kernels
