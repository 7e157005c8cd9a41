cmake_minimum_required(VERSION 3.18)
project(sluice LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release)
endif()

find_package(Threads REQUIRED)
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
execute_process(
  COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

set(CSRC ${CMAKE_CURRENT_SOURCE_DIR}/csrc)
set(CPU ${CSRC}/cpu)
if(CMAKE_CXX_COMPILER_ID STREQUAL MSVC)
  set(AVX2_FLAGS /arch:AVX2)
  set(AVX_VNNI_FLAG /arch:AVX2)
  set(AVX512_FLAGS /arch:AVX512)
else()
  # Multiplications fuse with additions only where the source says so, so that two kernels that
  # state the same arithmetic round alike.
  set(COMMON_FLAGS -Wall -Wextra -ffp-contract=off -fno-math-errno -fno-trapping-math)
  set(AVX2_FLAGS -mavx2 -mfma -mf16c)
  set(AVX_VNNI_FLAG -mavxvnni)
  set(AVX512_FLAGS ${AVX2_FLAGS} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni)
endif()

if(WIN32)
  add_compile_definitions(NOMINMAX WIN32_LEAN_AND_MEAN _CRT_SECURE_NO_WARNINGS)
endif()
if(MSVC)  # This includes clang-cl, which takes GCC's flags after a prefix.
  list(TRANSFORM COMMON_FLAGS PREPEND /clang:)
  list(REMOVE_ITEM COMMON_FLAGS /clang:-Wall)
  list(APPEND COMMON_FLAGS /W3 /utf-8 /bigobj /permissive-)
elseif(MINGW)
  add_link_options(-static)  # Python does not search the PATH for the compiler's libraries.
  if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
    # GCC aligns the stack to only 16 bytes on Windows, but spills wider vectors with aligned moves.
    list(APPEND COMMON_FLAGS -Wa,-muse-unaligned-vector-move -Wa,-mbig-obj)
  endif()
endif()

file(GLOB SOURCES CONFIGURE_DEPENDS
  ${CPU}/*.cpp ${CPU}/ops/*.cpp ${CSRC}/disk/*.cpp ${CSRC}/offload/*.cpp)
nanobind_add_module(_native STABLE_ABI NOMINSIZE NOSTRIP ${SOURCES})
target_include_directories(_native PRIVATE ${CPU} ${CSRC})
target_compile_options(_native PRIVATE ${COMMON_FLAGS})
target_link_libraries(_native PRIVATE Threads::Threads)

# The kernels are one source file, compiled once for each instruction set. The plainest comes first,
# because a linker keeps the first copy it meets of an inline function.
function(add_kernels isa)
  add_library(kernels_${isa} OBJECT ${CPU}/kernels/table.cpp)
  target_include_directories(kernels_${isa} PRIVATE ${CPU})
  target_compile_definitions(kernels_${isa} PRIVATE SLUICE_ISA=${isa} SLUICE_SIMD_HEADER="simd/${isa}.h")
  target_compile_options(kernels_${isa} PRIVATE ${COMMON_FLAGS} ${ARGN})
  target_link_libraries(_native PRIVATE kernels_${isa})
endfunction()

add_kernels(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$" AND CMAKE_SIZEOF_VOID_P EQUAL 8)
  target_compile_definitions(_native PRIVATE SLUICE_X86)
  add_kernels(avx2 ${AVX2_FLAGS})

  include(CheckCXXCompilerFlag)
  check_cxx_compiler_flag("${AVX_VNNI_FLAG}" HAS_AVX_VNNI)
  if(HAS_AVX_VNNI)
    target_compile_definitions(_native PRIVATE SLUICE_AVX_VNNI)
    add_kernels(avxvnni ${AVX2_FLAGS} ${AVX_VNNI_FLAG})
  endif()
  add_kernels(avx512 ${AVX512_FLAGS})

  # AMX only replaces one kernel of the AVX-512 set. A compiler with this flag has an assembler for it.
  check_cxx_compiler_flag(-mamx-int8 HAS_AMX)
  if(HAS_AMX AND CMAKE_SYSTEM_NAME STREQUAL Linux)
    target_compile_definitions(_native PRIVATE SLUICE_AMX)
    target_compile_definitions(kernels_avx512 PRIVATE SLUICE_AMX_HEADER="simd/amx.h")
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$" AND CMAKE_SYSTEM_NAME MATCHES "^(Linux|Darwin)$")
  target_compile_definitions(_native PRIVATE SLUICE_ARM)
  # GCC's scheduling before register allocation makes the matmuls' tiles spill.
  set(NEON_FLAGS $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>)
  add_kernels(neon ${NEON_FLAGS} -march=armv8.2-a+dotprod)
  add_kernels(i8mm ${NEON_FLAGS} -march=armv8.2-a+dotprod+i8mm -DSLUICE_I8MM)
endif()

install(TARGETS _native LIBRARY DESTINATION sluice/kernels/cpu)

# The weight encoders are a module of their own, also compiled once for each instruction set.
set(ENCODERS ${CSRC}/quant)
nanobind_add_module(_encoders STABLE_ABI ${ENCODERS}/module.cpp ${CPU}/processor.cpp)
target_include_directories(_encoders PRIVATE ${CSRC})
target_compile_options(_encoders PRIVATE ${COMMON_FLAGS})
target_link_libraries(_encoders PRIVATE Threads::Threads)

function(add_encoders isa)
  add_library(encoders_${isa} OBJECT ${ENCODERS}/encoders.cpp)
  target_compile_definitions(encoders_${isa} PRIVATE SLUICE_ISA=${isa})
  target_compile_options(encoders_${isa} PRIVATE ${COMMON_FLAGS} ${ARGN})
  target_link_libraries(_encoders PRIVATE encoders_${isa})
endfunction()

add_encoders(portable)
if(TARGET kernels_avx2 AND NOT CMAKE_CXX_COMPILER_ID STREQUAL MSVC)
  target_compile_definitions(_encoders PRIVATE SLUICE_X86)
  add_encoders(avx2 -mavx2)
  add_encoders(avx512 -mavx512f -mavx512dq)
endif()

install(TARGETS _encoders LIBRARY DESTINATION sluice/quant)
