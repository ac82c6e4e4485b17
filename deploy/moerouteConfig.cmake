# find_package(moeroute) gives the target moeroute::moeroute.
get_filename_component(_moeroute_root "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)
if(NOT TARGET moeroute::moeroute)
  file(GLOB _moeroute_abseil "${_moeroute_root}/lib/libabsl_*")
  add_library(moeroute::moeroute SHARED IMPORTED)
  set_target_properties(moeroute::moeroute PROPERTIES
    IMPORTED_LOCATION "${_moeroute_root}/lib/libmoeroute.so"
    INTERFACE_INCLUDE_DIRECTORIES "${_moeroute_root}/include"
    INTERFACE_COMPILE_FEATURES cxx_std_20
    INTERFACE_LINK_LIBRARIES "${_moeroute_abseil};${_moeroute_root}/lib/libstdc++.so.6")
endif()
