// An input is a method's number and its request. The ids and the token in it are made a session's.
#include "kernels/engine/tensor_memory.h"
#include "lane/protocol/version.h"
#include "memory/host.h"
#include "tests/conformance/generator.h"
#include "tests/fuzz/rig.h"
#include "tests/fuzz/targets.h"

namespace moeroute::test {
namespace {

using google::protobuf::FieldDescriptor;
using transport::Message;

constexpr size_t kLongestSeed = 2048;

struct Holdings {
  std::string token;
  uint64_t buffer;
  uint64_t plan;
  uint64_t descriptor;
};

void NameHoldings(Message& message, const Holdings& holdings) {
  const google::protobuf::Reflection& access = *message.GetReflection();
  std::vector<const FieldDescriptor*> fields;
  access.ListFields(message, &fields);
  for (const FieldDescriptor* field : fields) {
    const std::string_view name = field->name();
    if (name == "plan_ids") access.SetRepeatedUInt64(&message, field, 0, holdings.plan);
    if (field->is_repeated()) continue;
    if (field->message_type() != nullptr)
      NameHoldings(*access.MutableMessage(&message, field), holdings);
    if (name == "session_token") access.SetString(&message, field, holdings.token);
    if (name.ends_with("buffer_id")) access.SetUInt64(&message, field, holdings.buffer);
    if (name == "plan_id") access.SetUInt64(&message, field, holdings.plan);
    if (name == "descriptor_id") access.SetUInt64(&message, field, holdings.descriptor);
  }
}

template <auto kMethod, class Request, class Response>
bool Send(std::string_view bytes, const Holdings& holdings) {
  Request request;
  if (!request.ParseFromString(bytes)) return false;
  NameHoldings(request, holdings);
  server::Call context;
  Response response;
  const absl::Status status = (FuzzedServer().service.*kMethod)(context, request, response);
  CHECK(!absl::IsInternal(status)) << status;
  return status.ok();
}

#define MOEROUTE_SEND(Name) Send<&server::Service::Name, v1::Name##Request, v1::Name##Response>,
constexpr std::array kMethods = {
    MOEROUTE_OPERATORS(MOEROUTE_SEND) MOEROUTE_SEND(CreatePlan) MOEROUTE_SEND(UpdatePlan)
        MOEROUTE_SEND(ReleasePlan) MOEROUTE_SEND(RegisterBuffer) MOEROUTE_SEND(ReleaseBuffer)
            MOEROUTE_SEND(ReportLoad) MOEROUTE_SEND(GetActivity) MOEROUTE_SEND(OpenLane)};

Route PlanPrototype() {
  return {.config = {4, 2}, .logits = MatrixOf(4, {}), .bias = VectorOf({0, 0, 0, 1})};
}

bool Run(std::string_view input) {
  const auto send = kMethods[Take<uint8_t>(input) % kMethods.size()];
  server::Sessions& sessions = FuzzedServer().sessions;
  memory::Descriptor none;
  const auto session = OrDie(sessions.Open(none, 0));
  const auto buffer = [&] {
    auto made = HeapBuffer(4096);
    made->region.as<lane::Mailbox>()->version = lane::LayoutVersion();
    input.copy(made->region.as<char>() + 2048, 2048);
    return made;
  };
  const auto descriptor = [] {
    return std::make_shared<memory::Descriptor>(OrDie(memory::CreateHost(4096)).descriptor);
  };
  const bool accepted = send(
      input,
      {session->token, OrDie(session->buffers.Add(0, buffer)),
       OrDie(session->plans.Add(0, [] { return kernels::Plan::Create(PlanPrototype(), nullptr); })),
       OrDie(session->descriptors.Add(0, descriptor))});
  sessions.Close(*session);
  return accepted;
}

std::vector<std::string> Seeds() {
  constexpr size_t kOperators = std::variant_size_v<Operator>;
  std::vector<std::string> seeds;
  const auto add = [&](size_t method, const Message& request) {
    seeds.push_back(static_cast<char>(method) + request.SerializeAsString());
  };
  const auto inline_data = [](const kernels::Field& field, v1::Tensor& message) {
    return kernels::Copy(field.tensor(), transport::InlineData(field.tensor(), message), nullptr);
  };
  Generator generator(1);
  for (size_t made = 0; made < 8 * kOperators;) {
    Operator op = generator.Call(made % kOperators);
    v1::CreatePlanRequest plan;
    plan.set_session_token("t");
    CHECK_OK(transport::Encode(op, *plan.mutable_operation(), inline_data));
    if (plan.ByteSizeLong() > kLongestSeed) continue;
    std::vector<const FieldDescriptor*> chosen;
    v1::Operation::GetReflection()->ListFields(plan.operation(), &chosen);
    add(made++ % kOperators,
        v1::Operation::GetReflection()->GetMessage(plan.operation(), chosen[0]));
    // Only a plan checks every entry of a table.
    if (kernels::Plan::Create(op, nullptr).ok()) add(kOperators, plan);
  }
  v1::RouteRequest by_buffer;
  by_buffer.mutable_call()->set_session_token("t");
  by_buffer.mutable_call()->set_plan_id(1);
  transport::Describe(MatrixOf(4, Values(8)), *by_buffer.mutable_logits());
  by_buffer.mutable_logits()->set_buffer_id(1);
  by_buffer.mutable_logits()->set_offset_bytes(2048);
  transport::Describe(MatrixOf(2, Values(4)), *by_buffer.mutable_out()->mutable_weights());
  by_buffer.mutable_out()->mutable_weights()->set_buffer_id(1);
  add(Operator(Route()).index(), by_buffer);
  add(kMethods.size() - 2, v1::GetActivityRequest());
  v1::OpenLaneRequest lane;
  lane.set_session_token("t");
  lane.set_mailbox_buffer_id(1);
  lane.set_data_buffer_id(1);
  lane.add_plan_ids(1);
  lane.set_max_tokens(2);
  lane.set_timeout_us(5000);
  add(kMethods.size() - 1, lane);
  return seeds;
}

}  // namespace

FuzzTarget Requests() { return {Run, Seeds}; }

}  // namespace moeroute::test
