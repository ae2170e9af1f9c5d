# After find_package(whaam), link to whaam::whaam, or to whaam::static.
if(TARGET whaam::static)
    return()
endif()
get_filename_component(_whaam_prefix "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)

add_library(whaam::static STATIC IMPORTED)
set_target_properties(whaam::static PROPERTIES
    IMPORTED_LOCATION "${_whaam_prefix}/lib/${CMAKE_STATIC_LIBRARY_PREFIX}whaam${CMAKE_STATIC_LIBRARY_SUFFIX}"
    INTERFACE_INCLUDE_DIRECTORIES "${_whaam_prefix}/include")
string(REGEX MATCHALL "(-framework )?[^ ]+" _whaam_system_libraries "@SYSTEM_LIBRARIES@")
# CMake chooses the C runtime, and would take this flag for a path.
list(FILTER _whaam_system_libraries EXCLUDE REGEX "^/defaultlib")
target_link_libraries(whaam::static INTERFACE ${_whaam_system_libraries})

set(_whaam_shared "${_whaam_prefix}/lib/${CMAKE_SHARED_LIBRARY_PREFIX}whaam${CMAKE_SHARED_LIBRARY_SUFFIX}")
if(EXISTS "${_whaam_shared}")
    add_library(whaam::whaam SHARED IMPORTED)
    set_target_properties(whaam::whaam PROPERTIES
        IMPORTED_LOCATION "${_whaam_shared}"
        INTERFACE_INCLUDE_DIRECTORIES "${_whaam_prefix}/include")
    if(WIN32)
        set_target_properties(whaam::whaam PROPERTIES IMPORTED_IMPLIB "${_whaam_shared}.lib")
    endif()
endif()
