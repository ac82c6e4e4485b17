#pragma once

namespace moeroute::python {

// Writes a zero byte to a socket every second, whoever holds the GIL, until it is shut down or its
// peer has closed it.
void StartHeartbeat(int socket);

}  // namespace moeroute::python
