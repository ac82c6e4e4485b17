# Builds client.cc against the bundle. See docs/cpp.md.
cmake_minimum_required(VERSION 3.20)
project(moeroute_example CXX)
find_package(moeroute 1.0 REQUIRED)
add_executable(client client.cc)
target_link_libraries(client PRIVATE moeroute::moeroute)
