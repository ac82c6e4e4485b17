#pragma once

#include "proto/routing.grpc.pb.h"
#include "server/executor.h"
#include "server/lanes.h"
#include "server/metrics.h"
#include "server/session.h"
#include "transport/convert.h"

namespace moeroute::server {

#define MOEROUTE_OTHER_RPCS(X) \
  X(ListDevices)               \
  X(RegisterBuffer)            \
  X(ReleaseBuffer)             \
  X(CreatePlan) X(UpdatePlan) X(ReleasePlan) X(OpenLane) X(ReportLoad) X(GetActivity)

// moeroute.v1.Routing. A request is decoded, given its memory, checked, run and answered.
class Service {
 public:
  using Context = Call&;

  Service(const Executors& executors, Sessions& sessions, Lanes& lanes, Metrics& metrics)
      : executors_(executors), sessions_(sessions), lanes_(lanes), metrics_(metrics) {}

#define MOEROUTE_RPC(Name, handling)                                   \
  absl::Status Name(Context context, const v1::Name##Request& request, \
                    v1::Name##Response& response) {                    \
    return handling;                                                   \
  }
#define MOEROUTE_OPERATOR_RPC(Op)                                                  \
  MOEROUTE_RPC(Op, Run(context, moeroute::Op(), request.call(), request, response, \
                       *response.mutable_device_uuid()))
#define MOEROUTE_OTHER_RPC(Name) MOEROUTE_RPC(Name, Handle(context, request, response))

  MOEROUTE_OPERATORS(MOEROUTE_OPERATOR_RPC)
  MOEROUTE_OTHER_RPCS(MOEROUTE_OTHER_RPC)

 private:
  absl::Status Run(Context context, kernels::Operator op, const v1::Call& call,
                   const transport::Message& request, transport::Message& response,
                   std::string& device_uuid);
  absl::Status Handle(Context, const v1::ListDevicesRequest&, v1::ListDevicesResponse&) const;
  absl::Status Handle(Context, const v1::RegisterBufferRequest&, v1::RegisterBufferResponse&);
  absl::Status Handle(Context, const v1::ReleaseBufferRequest&, v1::ReleaseBufferResponse&);
  absl::Status Handle(Context, const v1::CreatePlanRequest&, v1::CreatePlanResponse&);
  absl::Status Handle(Context, const v1::UpdatePlanRequest&, v1::UpdatePlanResponse&);
  absl::Status Handle(Context, const v1::ReleasePlanRequest&, v1::ReleasePlanResponse&);
  absl::Status Handle(Context, const v1::OpenLaneRequest&, v1::OpenLaneResponse&);
  absl::Status Handle(Context, const v1::ReportLoadRequest&, v1::ReportLoadResponse&);
  absl::Status Handle(Context, const v1::GetActivityRequest&, v1::GetActivityResponse&);

  // The call counts as one of the session's for as long as the result is held.
  absl::StatusOr<std::shared_ptr<Session>> SessionOf(Context context, const std::string& token,
                                                     std::string_view field = "session_token");
  absl::StatusOr<memory::Region> Import(const v1::RegisterBufferRequest& request,
                                        const memory::Descriptor* descriptor) const;

  const Executors& executors_;
  Sessions& sessions_;
  Admission& admission_ = sessions_.admission();
  Lanes& lanes_;
  Metrics& metrics_;
};

}  // namespace moeroute::server
