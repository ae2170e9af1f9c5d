// Lets the real cuDNN plan whaam's convolutions on a machine that has no GPU.
//
// Since version 9.8 the library takes a description of a device in place of a handle. whaam loads this
// file as cuDNN, and it passes each call on to the library at REAL_CUDNN. It swaps each handle for the
// device in REAL_CUDNN_DEVICE, and executes nothing.

#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>

#include <cudnn_graph.h>

namespace {

void* real_function(const char* name) {
    static void* library = dlopen(getenv("REAL_CUDNN"), RTLD_LAZY);
    return dlsym(library, name);
}

#define REAL(name) ((decltype(&name))real_function(#name))

cudnnStatus_t set_device(cudnnBackendDescriptor_t descriptor, cudnnBackendAttributeName_t name) {
    static cudnnBackendDescriptor_t device;
    if (!device) {
        const char* json = getenv("REAL_CUDNN_DEVICE");
        REAL(cudnnBackendCreateDescriptor)(CUDNN_BACKEND_DEVICEPROP_DESCRIPTOR, &device);
        REAL(cudnnBackendSetAttribute)(device, CUDNN_ATTR_DEVICEPROP_JSON_REPRESENTATION,
                                       CUDNN_TYPE_CHAR, strlen(json) + 1, json);
        if (REAL(cudnnBackendFinalize)(device) != CUDNN_STATUS_SUCCESS) abort();
    }
    return REAL(cudnnBackendSetAttribute)(descriptor, name, CUDNN_TYPE_BACKEND_DESCRIPTOR, 1, &device);
}

}  // namespace

size_t cudnnGetVersion() {
    return REAL(cudnnGetVersion)();
}

size_t cudnnGetCudartVersion() {
    return REAL(cudnnGetCudartVersion)();
}

void cudnnGetLastErrorString(char* message, size_t capacity) {
    REAL(cudnnGetLastErrorString)(message, capacity);
}

cudnnStatus_t cudnnCreate(cudnnHandle_t*) {
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetStream(cudnnHandle_t, cudaStream_t) {
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t kind,
                                           cudnnBackendDescriptor_t* descriptor) {
    return REAL(cudnnBackendCreateDescriptor)(kind, descriptor);
}

cudnnStatus_t cudnnBackendDestroyDescriptor(cudnnBackendDescriptor_t descriptor) {
    return REAL(cudnnBackendDestroyDescriptor)(descriptor);
}

cudnnStatus_t cudnnBackendSetAttribute(cudnnBackendDescriptor_t descriptor,
                                       cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t count,
                                       const void* values) {
    if (name == CUDNN_ATTR_OPERATIONGRAPH_HANDLE) return CUDNN_STATUS_SUCCESS;
    if (name == CUDNN_ATTR_EXECUTION_PLAN_HANDLE) {
        return set_device(descriptor, CUDNN_ATTR_EXECUTION_PLAN_DEVICEPROP);
    }
    if (name == CUDNN_ATTR_ENGINEHEUR_MODE) set_device(descriptor, CUDNN_ATTR_ENGINEHEUR_DEVICEPROP);
    return REAL(cudnnBackendSetAttribute)(descriptor, name, type, count, values);
}

cudnnStatus_t cudnnBackendFinalize(cudnnBackendDescriptor_t descriptor) {
    return REAL(cudnnBackendFinalize)(descriptor);
}

cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t const descriptor,
                                       cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t capacity,
                                       int64_t* count, void* values) {
    return REAL(cudnnBackendGetAttribute)(descriptor, name, type, capacity, count, values);
}

cudnnStatus_t cudnnBackendExecute(cudnnHandle_t, cudnnBackendDescriptor_t, cudnnBackendDescriptor_t) {
    return CUDNN_STATUS_SUCCESS;
}
