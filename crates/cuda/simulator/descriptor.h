// cuDNN's descriptors, as the stand-in keeps them.
#pragma once

#include <cudnn_graph.h>

#include <map>
#include <memory>

#include "simulator.h"

namespace sim {

struct Descriptor;
using Shared = std::shared_ptr<Descriptor>;
using Name = cudnnBackendAttributeName_t;

struct Descriptor {
    struct Attribute {
        cudnnBackendAttributeType_t type;
        // Numbers, enums and pointers; or the bits of a double.
        std::vector<int64_t> values;
        std::vector<Shared> descriptors;
    };
    cudnnBackendDescriptorType_t kind;
    bool finalized = false;
    std::map<Name, Attribute> attributes;

    const Attribute &get(Name name, cudnnBackendAttributeType_t type) const {
        auto found = attributes.find(name);
        REQUIRE(found != attributes.end() && found->second.type == type, "attribute %d is unset, or not of type %d", name, type);
        return found->second;
    }

    int64_t number(Name name, cudnnBackendAttributeType_t type) const { return get(name, type).values.at(0); }
    const std::vector<int64_t> &numbers(Name name) const { return get(name, CUDNN_TYPE_INT64).values; }
    bool flag(Name name) const { return attributes.count(name) && number(name, CUDNN_TYPE_BOOLEAN); }
    const Descriptor &child(Name name) const { return *get(name, CUDNN_TYPE_BACKEND_DESCRIPTOR).descriptors.at(0); }
    const Descriptor *optional(Name name) const { return attributes.count(name) ? &child(name) : nullptr; }
};

// Checks the tensors' addresses now, and returns the work of running the graph on them.
std::function<void()> bind_graph(Shared graph, const std::map<int64_t, char *> &addresses);

} // namespace sim
