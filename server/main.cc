#include "server/command.h"

int main(int argc, char** argv) { return moeroute::server::RunCommand(argc, argv); }
