// moeroute._native. Every call into the client or the server is made without the GIL: they may
// wait, and a thread that drops an array while holding one of their locks needs it.
#include <absl/strings/strip.h>
#include <google/protobuf/util/json_util.h>
#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>
#include <unistd.h>

#include "client/doctor.h"
#include "client/python/native/convert.h"
#include "client/python/native/heartbeat.h"
#include "client/python/native/held.h"
#include "client/python/native/lanes.h"
#include "client/python/native/torch_ops.h"
#include "client/router.h"
#include "kernels/compare/compare.h"
#include "kernels/config/model_families.h"
#include "kernels/config/read_router.h"
#include "kernels/histogram/histogram.h"
#include "kernels/printable.h"
#include "kernels/ragged/ragged.h"
#include "server/server.h"
#include "server/version.h"
#include "transport/fork_guard.h"
#include "transport/link.h"
#include "transport/pem.h"

namespace moeroute::python {
namespace {

// Made by a process, and stopped only by that one: a forked child has none of its threads.
struct OwnServer {
  explicit OwnServer(std::unique_ptr<Server> started) : server(std::move(started)) {}
  OwnServer(OwnServer&&) = default;
  ~OwnServer() {
    if (getpid() != pid) std::ignore = server.release();
  }

  std::unique_ptr<Server> server;
  pid_t pid = getpid();
};

using TlsFiles = std::array<std::string, 3>;
Tls ToTls(const TlsFiles& files) { return {files[0], files[1], files[2]}; }

void BindRouter(nb::module_& module) {
  nb::class_<HeldPlan>(module, "Plan")
      .def("run",
           [](const HeldPlan& self, const nb::dict& arguments) {
             PyCall call(arguments);
             const CallOptions options = call.OptionsToRun();
             OrRaise(WithoutGil([&] { return self.value->Run(call.route(), options); }));
             return call.Outputs();
           })
      // `stream` is for arrays on the host.
      .def("update", [](const HeldPlan& self, const nb::dict& arguments, uintptr_t stream) {
        PyCall call(arguments);
        const CallOptions options = call.OptionsToRun();
        Stream order = options.device.is_cuda() ? options.stream : ToStream(stream);
        Raise(WithoutGil([&] { return self.value->Update(call.route(), order); }));
      });
  nb::class_<HeldRouter>(module, "Router")
      .def("run",
           [](const HeldRouter& self, std::string_view name, const nb::dict& arguments) {
             PyCall call(name, arguments);
             const CallOptions options = call.OptionsToRun();
             const auto run = [&](const auto& op) { return self.value->Run(op, options).status(); };
             Raise(WithoutGil([&] { return std::visit(run, call.op()); }));
             return call.Outputs();
           })
      .def(
          "plan",
          [](const HeldRouter& self, const nb::dict& arguments, nb::handle dtype) {
            PyCall call(arguments);
            Stream stream = call.OptionsToRun().stream;
            Route& op = call.route();
            const Tensor& gate = op.gate_weight;
            const DType usual = gate.given() ? gate.dtype : DType::kFloat32;
            const int64_t experts =
                std::clamp<int64_t>(op.config.num_experts, 0, INT32_MAX / 2) +
                std::clamp<int64_t>(op.config.num_shared_logits, 0, INT32_MAX / 2);
            (gate.given() ? op.hidden_states : op.logits) =
                Tensor::Matrix(dtype.is_none() ? usual : ToDType("dtype", dtype), 0,
                               gate.given() ? gate.columns() : experts);
            if (op.config.hash_routing) op.input_ids = Tensor::Vector(DType::kInt64, 0);
            return HeldPlan(OrRaise(WithoutGil([&] { return self.value->MakePlan(op, stream); })));
          },
          nb::arg(), nb::arg().none())
      .def("close", [](const HeldRouter& self) { WithoutGil([&] { self.value->Close(); }); });
  module.def("local", [] { return HeldRouter(Router::Local()); });
  module.def("connect", [](const std::string& address, double timeout, const std::string& uuid,
                           const TlsFiles& tls, const std::string& model) {
    const ConnectOptions options = {absl::Seconds(timeout), uuid, ToTls(tls), model};
    return HeldRouter(OrRaise(WithoutGil([&] { return Router::Connect(address, options); })));
  });
  // Checks a call and makes its outputs, for another provider to fill.
  module.def("prepare", [](std::string_view name, const nb::dict& arguments) {
    PyCall call(name, arguments);
    OrRaise(kernels::PrepareCall(call.op(), call.OptionsToRun()));
    return call.Outputs();
  });
}

void BindServer(nb::module_& module) {
  using HeldServer = Held<OwnServer>;
  nb::class_<HeldServer>(module, "Server").def("close", &HeldServer::Drop);
  module.def("serve", [](const std::vector<std::string>& listen,
                         const std::vector<std::string>& devices, bool resident,
                         const std::vector<uint32_t>& allow_uids, const TlsFiles& tls,
                         bool insecure, const std::string& metrics, bool expert_metrics) {
    const ServerOptions options = {listen,     devices,  resident, allow_uids,
                                   ToTls(tls), insecure, metrics,  expert_metrics};
    std::unique_ptr<Server> server = OrRaise(WithoutGil([&] { return Server::Start(options); }));
    const Server& started = *server;
    return nb::make_tuple(HeldServer(OwnServer(std::move(server))), started.addresses(),
                          started.metrics_address());
  });
}

// One call to a server, with its messages as JSON.
template <class Request, class Response>
absl::StatusOr<std::string> CallAsJson(transport::Method<Request, Response> method,
                                       const std::string& address, const Tls& files,
                                       std::string_view text) {
  Request request;
  RETURN_IF_ERROR(google::protobuf::util::JsonStringToMessage(text, &request));
  RETURN_IF_ERROR(transport::RefuseIfForked());
  ASSIGN_OR_RETURN(const transport::Address parsed, transport::Address::Parse(address));
  ASSIGN_OR_RETURN(const Tls pem, transport::ReadPem(files));
  transport::Link link(parsed, absl::Seconds(5), pem);
  const transport::Deadline deadline;
  // The session only says whether this user is allowed in.
  if (absl::Status opened = link.Open(); !opened.ok() && !absl::IsResourceExhausted(opened))
    return opened;
  ASSIGN_OR_RETURN(const Response response, link.Call(method, request));
  std::string json;
  RETURN_IF_ERROR(
      google::protobuf::util::MessageToJsonString(response, &json,
                                                  {.always_print_fields_with_no_presence = true,
                                                   .preserve_proto_field_names = true,
                                                   .unquote_int64_if_possible = true}));
  return json;
}

// A struct of tensors, from arrays in the order of its members. Any may be None. The first is an
// input, whose rows may have a stride.
template <class Tensors, size_t kCount = sizeof(Tensors) / sizeof(Tensor)>
Tensors ViewsOf(const nb::args& arrays) {
  std::array<Tensor, kCount> views;
  for (size_t i = 0; i < arrays.size(); ++i) {
    if (!arrays[i].is_none())
      views.at(i) =
          OrRaise(PyArrays::View("an array", arrays[i], i == 0 ? Use::kReadRows : Use::kWrite));
  }
  return std::apply([](auto... each) { return Tensors{std::move(each)...}; }, views);
}

// On the first array's stream.
template <class Tensors>
void RunOnArrays(absl::Status (*run)(const Tensors&, Stream), const nb::args& arrays) {
  const Device device = OrRaise(PyArrays::View("an array", arrays[0], Use::kReadRows)).device;
  Raise(run(ViewsOf<Tensors>(arrays),
            device.is_cuda() ? PyArrays::StreamOf(arrays[0], device) : nullptr));
}

// For the commands, moeroute.ops and the engines' plugins.
void BindTools(nb::module_& module) {
  module.def("compare", [](const nb::dict& ours, const nb::args& arrays) {
    PyCall call(ours);
    const auto with = ViewsOf<kernels::Comparison>(arrays);
    Stream stream = call.OptionsToRun().stream;
    Raise(WithoutGil([&] { return kernels::Compare(call.route(), with, stream); }));
  });
  module.def("ragged", [](const nb::args& arrays) { RunOnArrays(kernels::MakeRagged, arrays); });
  module.def("add_to_histogram",
             [](const nb::args& arrays) { RunOnArrays(kernels::AddToHistogram, arrays); });
  module.def("activity", [](const std::string& address, const TlsFiles& tls) {
    return OrRaise(WithoutGil(
        [&] { return CallAsJson(&transport::Stub::GetActivity, address, ToTls(tls), "{}"); }));
  });
  module.def("report_load", [](const std::string& address, std::string_view report) {
    OrRaise(
        WithoutGil([&] { return CallAsJson(&transport::Stub::ReportLoad, address, {}, report); }));
  });
  module.def(
      "examine",
      [](const std::optional<std::string>& address) {
        nb::list findings;
        for (const auto& [name, status, detail, cure] : WithoutGil([&] {
               return address ? client::ExamineServer(*address) : client::ExamineNode();
             })) {
          findings.append(nb::make_tuple(name, status, detail, cure));
        }
        return findings;
      },
      nb::arg("address").none());
  module.def("start_heartbeat", StartHeartbeat);
  module.def("socket_path", [](const std::string& address) {
    return OrRaise(transport::Address::Parse(address)).path;
  });
  module.def(
      "implement_torch_op",
      [](const std::string& library, const std::string& name, const std::string& operation,
         const decltype(TorchOp::arguments)& arguments, const decltype(TorchOp::derived)& derived,
         const std::vector<std::string>& results, bool as_vllm) {
        Raise(ImplementTorchOp(library, {name, operation, arguments, derived, results, as_vllm}));
      });
}

}  // namespace

// NOLINTNEXTLINE(performance-unnecessary-value-param): nanobind's signature.
NB_MODULE(_native, module) {
  nb::set_leak_warnings(false);
  SurviveUnwindingAtExit();
  module.attr("version") = kVersion;
  module.def("printable", [](std::string_view text) { return Printable(text); });
  BindRouter(module);
  BindLanes(module);
  BindServer(module);
  BindTools(module);
  module.def(
      "read_config",
      [](const nb::bytes& path, std::optional<int64_t> layer) {
        return FromConfig(OrRaise(RouterConfig::FromFile({path.c_str(), path.size()}, layer)));
      },
      nb::arg("path"), nb::arg("layer").none());
  module.def(
      "parse_config",
      [](std::string_view json, std::optional<int64_t> layer) {
        return FromConfig(OrRaise(RouterConfig::FromJson(json, layer)));
      },
      nb::arg("json"), nb::arg("layer").none());
  module.def("parse_shape", [](const nb::bytes& json) {
    kernels::ModelJson model({json.c_str(), json.size()});
    const kernels::ModelShape shape = kernels::ReadShape(model);
    const RouterConfig router = kernels::ReadRouter(
        model, shape.moe_layers.empty() ? std::nullopt : std::optional(shape.moe_layers.back()));
    Raise(model.status());
    nb::dict fields;
    fields["experts"] = router.num_experts;
    fields["topk"] = router.topk;
    fields["layers"] = shape.layers;
    fields["prediction_layers"] = shape.prediction_layers;
    fields["moe_layers"] = shape.moe_layers;
    fields["expert_inputs"] = shape.expert_inputs;
    fields["expert_width"] = shape.expert_width;
    fields["gated"] = shape.gated;
    return fields;
  });
  module.def("fields", DescribeFields);
  module.def("model_table", kernels::FamiliesInMarkdown);
}

}  // namespace moeroute::python
