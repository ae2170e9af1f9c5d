cmake_minimum_required(VERSION 3.16)
project(whaam_examples C CXX)
find_package(whaam 0.1 REQUIRED)

add_executable(personalise personalise.c)
target_link_libraries(personalise whaam::whaam)

add_executable(gradients gradients.cpp)
target_compile_features(gradients PRIVATE cxx_std_17)
target_link_libraries(gradients whaam::static)
