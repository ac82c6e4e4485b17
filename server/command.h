#pragma once

namespace moeroute::server {

// moeroute-server. Returns its exit status.
int RunCommand(int argc, char** argv);

}  // namespace moeroute::server
