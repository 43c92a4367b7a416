// cuDNN's backend API, down to where a graph is run. Whether the real library would plan a graph is not judged here,
// but by giving it to the real library.
#include "descriptor.h"

using namespace sim;

struct cudnnContext {
    cudaStream_t stream = nullptr;
};

constexpr int64_t WORKSPACE_BYTES = 4096;

static Shared &shared(cudnnBackendDescriptor_t handle) { return *static_cast<Shared *>(handle); }

static size_t element_bytes(cudnnBackendAttributeType_t type) {
    switch (type) {
    case CUDNN_TYPE_BOOLEAN: return 1;
    case CUDNN_TYPE_INT64:
    case CUDNN_TYPE_DOUBLE:
    case CUDNN_TYPE_HANDLE:
    case CUDNN_TYPE_VOID_PTR:
    case CUDNN_TYPE_BACKEND_DESCRIPTOR: return 8;
    default: return sizeof(cudnnDataType_t);
    }
}

size_t cudnnGetVersion() { return fault("old-cudnn") ? 90500 : fault("cudnn-9.19") ? 91900 : CUDNN_VERSION; }
size_t cudnnGetCudartVersion() { return CUDA_VERSION; }
const char *cudnnGetErrorString(cudnnStatus_t) { return "the simulated cuDNN refuses it"; }
void cudnnGetLastErrorString(char *message, size_t) { *message = 0; }

cudnnStatus_t cudnnCreate(cudnnHandle_t *handle) {
    current_gpu();
    *handle = new cudnnContext;
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t stream) {
    handle->stream = stream;
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t kind, cudnnBackendDescriptor_t *handle) {
    *handle = new Shared(new Descriptor{kind, false, {}});
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendDestroyDescriptor(cudnnBackendDescriptor_t handle) {
    delete &shared(handle);
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendSetAttribute(cudnnBackendDescriptor_t handle, Name name, cudnnBackendAttributeType_t type,
                                       int64_t count, const void *elements) {
    if (shared(handle)->finalized) return CUDNN_STATUS_NOT_INITIALIZED;
    Descriptor::Attribute attribute = {type, std::vector<int64_t>(count), {}};
    for (int64_t i = 0; i < count; i++) {
        memcpy(&attribute.values[i], static_cast<const char *>(elements) + i * element_bytes(type), element_bytes(type));
        if (type != CUDNN_TYPE_BACKEND_DESCRIPTOR) continue;
        attribute.descriptors.push_back(shared(reinterpret_cast<void *>(attribute.values[i])));
        if (!attribute.descriptors.back()->finalized) return CUDNN_STATUS_BAD_PARAM_NOT_FINALIZED;
    }
    shared(handle)->attributes[name] = attribute;
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendFinalize(cudnnBackendDescriptor_t handle) {
    Descriptor &descriptor = *shared(handle);
    if (descriptor.kind == CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR) {
        descriptor.get(CUDNN_ATTR_EXECUTION_PLAN_HANDLE, CUDNN_TYPE_HANDLE);
        // The first engine that the heuristics offer need not work.
        bool first = descriptor.child(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG).numbers(CUDNN_ATTR_ENGINE_GLOBAL_INDEX)[0] == 0;
        bool refuses = fault("cudnn-refuses") || (fault("cudnn-refuses-on-1") && current_gpu() == 1);
        if (first || refuses) return CUDNN_STATUS_NOT_SUPPORTED;
        static int plans;
        trace("cuDNN plan " + std::to_string(++plans));
    }
    descriptor.finalized = true;
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t handle, Name name, cudnnBackendAttributeType_t type,
                                       int64_t room, int64_t *count, void *elements) {
    const Descriptor &descriptor = *shared(handle);
    if (!descriptor.finalized) return CUDNN_STATUS_NOT_INITIALIZED;
    if (name == CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE && type == CUDNN_TYPE_INT64 && room > 0) {
        *count = 1;
        *static_cast<int64_t *>(elements) = WORKSPACE_BYTES;
        return CUDNN_STATUS_SUCCESS;
    }
    REQUIRE(name == CUDNN_ATTR_ENGINEHEUR_RESULTS && type == CUDNN_TYPE_BACKEND_DESCRIPTOR, "attribute %d is not simulated", name);
    *count = std::min<int64_t>(room, 2);
    for (int64_t i = 0; i < *count; i++) {
        Descriptor &engine = *shared(static_cast<cudnnBackendDescriptor_t *>(elements)[i]);
        if (engine.kind != CUDNN_BACKEND_ENGINECFG_DESCRIPTOR) return CUDNN_STATUS_BAD_PARAM;
        engine.attributes[CUDNN_ATTR_ENGINE_OPERATION_GRAPH] = descriptor.get(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, type);
        engine.attributes[CUDNN_ATTR_ENGINE_GLOBAL_INDEX] = {CUDNN_TYPE_INT64, {i}, {}};
        engine.finalized = true;
    }
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendExecute(cudnnHandle_t handle, cudnnBackendDescriptor_t plan, cudnnBackendDescriptor_t pack_handle) {
    const Descriptor &pack = *shared(pack_handle), &engine = shared(plan)->child(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG);
    if (!pack.finalized || !shared(plan)->finalized) return CUDNN_STATUS_BAD_PARAM_NOT_FINALIZED;
    const auto &ids = pack.numbers(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS);
    const auto &pointers = pack.get(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_TYPE_VOID_PTR).values;
    std::map<int64_t, char *> addresses;
    for (size_t i = 0; i < ids.size(); i++) addresses[ids[i]] = reinterpret_cast<char *>(pointers.at(i));
    if (addresses.size() != pointers.size()) return CUDNN_STATUS_BAD_PARAM_DUPLICATED_ENTRIES;
    auto workspace = reinterpret_cast<void *>(pack.number(CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_TYPE_VOID_PTR));
    auto run = bind_graph(engine.get(CUDNN_ATTR_ENGINE_OPERATION_GRAPH, CUDNN_TYPE_BACKEND_DESCRIPTOR).descriptors[0], addresses);
    enqueue(handle->stream, "cudnnBackendExecute", [=] {
        trace("cuDNN");
        sim::count("cuDNN", "attention");
        clobber(workspace, WORKSPACE_BYTES);
        run();
    });
    return CUDNN_STATUS_SUCCESS;
}
