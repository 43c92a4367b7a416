// Runs a cuDNN graph operation by operation, knowing nothing of attention, one slot of the first axis at a time.
//
// Tensors are read and written through their own types, strides and ragged offsets. A slot's sequence axes are
// truncated to the lengths that the matmuls' size overrides give them, as in the real kernels.
#include <array>
#include <bit>
#include <cmath>

#include "descriptor.h"

namespace sim {
namespace {

using Axes = std::array<int64_t, 3>;

// A tensor's descriptor, decoded.
struct Tensor {
    int64_t id;
    std::vector<int64_t> dims, strides;
    cudnnDataType_t type;
    bool is_virtual, by_value;
    const Descriptor *offsets;

    Tensor(const Descriptor &d)
        : id(d.numbers(CUDNN_ATTR_TENSOR_UNIQUE_ID)[0]), dims(d.numbers(CUDNN_ATTR_TENSOR_DIMENSIONS)),
          strides(d.numbers(CUDNN_ATTR_TENSOR_STRIDES)),
          type(cudnnDataType_t(d.number(CUDNN_ATTR_TENSOR_DATA_TYPE, CUDNN_TYPE_DATA_TYPE))),
          is_virtual(d.flag(CUDNN_ATTR_TENSOR_IS_VIRTUAL)), by_value(d.flag(CUDNN_ATTR_TENSOR_IS_BY_VALUE)),
          offsets(d.optional(CUDNN_ATTR_TENSOR_RAGGED_OFFSET_DESC)) {
        REQUIRE(dims.size() == 4 && strides.size() == 4, "only tensors of four axes are simulated");
    }

    size_t element_bytes() const { return type == CUDNN_DATA_BFLOAT16 ? 2 : type == CUDNN_DATA_INT64 ? 8 : 4; }
    // For a tensor in memory, this is the one of its last two axes that does not lie within a head.
    int sequence_axis() const { return strides[3] > strides[2] ? 3 : 2; }
};

// One slot of a tensor: [heads, rows, cols]. Reading broadcasts along an axis that is shorter than the reader's.
struct Values {
    Axes shape = {};
    std::vector<float> data;

    Values() = default;
    explicit Values(Axes shape) : shape(shape), data(shape[0] * shape[1] * shape[2]) {}

    int64_t index(Axes at, int64_t heads) const {
        int64_t head = shape[0] == heads ? at[0] : at[0] / (heads / shape[0]);
        return (head * shape[1] + (shape[1] > 1 ? at[1] : 0)) * shape[2] + (shape[2] > 1 ? at[2] : 0);
    }

    float get(Axes at, int64_t heads) const { return data[index(at, heads)]; }

    template <class Visit> void each(Visit visit) {
        float *value = data.data();
        for (int64_t head = 0; head < shape[0]; head++)
            for (int64_t row = 0; row < shape[1]; row++)
                for (int64_t col = 0; col < shape[2]; col++) visit(Axes{head, row, col}, *value++);
    }
};

struct Bound {
    Shared graph;
    std::map<int64_t, char *> addresses;
    std::map<int64_t, float> scalars;
    // For each tensor of ragged offsets, by id, this is the least token stride among the tensors that use it.
    std::map<int64_t, int64_t> offset_units;
    // For each operand of a matmul, by id, this is the override of its sequence axis.
    std::map<int64_t, const Descriptor *> lengths;

    const std::vector<Shared> &operations() const {
        return graph->get(CUDNN_ATTR_OPERATIONGRAPH_OPS, CUDNN_TYPE_BACKEND_DESCRIPTOR).descriptors;
    }

    int64_t integer(const Tensor &tensor, int64_t index) const {
        REQUIRE(index < tensor.dims[0], "tensor %ld has no element %ld", tensor.id, index);
        const char *address = addresses.at(tensor.id) + index * tensor.strides[0] * tensor.element_bytes();
        check_access(address, tensor.element_bytes());
        if (tensor.type == CUDNN_DATA_INT64) return *reinterpret_cast<const int64_t *>(address);
        REQUIRE(tensor.type == CUDNN_DATA_INT32, "tensor %ld is not of integers", tensor.id);
        return *reinterpret_cast<const int32_t *>(address);
    }

    void bind(const Descriptor &descriptor) {
        Tensor tensor = descriptor;
        if (tensor.offsets) bind(*tensor.offsets);
        if (tensor.is_virtual) return;
        REQUIRE(addresses.count(tensor.id), "tensor %ld has no address", tensor.id);
        char *address = addresses[tensor.id];
        REQUIRE(gpu_can_reach(address) != tensor.by_value, "tensor %ld is on the wrong side of the bus", tensor.id);
        if (tensor.by_value && tensor.type == CUDNN_DATA_INT32) scalars[tensor.id] = *reinterpret_cast<int32_t *>(address);
        else if (tensor.by_value) scalars[tensor.id] = *reinterpret_cast<float *>(address);
        else REQUIRE(uintptr_t(address) % descriptor.numbers(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT)[0] == 0, "tensor %ld is misaligned", tensor.id);
        if (tensor.offsets) {
            int64_t stride = tensor.strides[tensor.sequence_axis()];
            int64_t &unit = offset_units.try_emplace(Tensor(*tensor.offsets).id, stride).first->second;
            unit = std::min(unit, stride);
        }
    }

    void bind_lengths(const Descriptor &matmul) {
        const Descriptor *m = matmul.optional(CUDNN_ATTR_OPERATION_MATMUL_GEMM_M_OVERRIDE_DESC);
        const Descriptor *n = matmul.optional(CUDNN_ATTR_OPERATION_MATMUL_GEMM_N_OVERRIDE_DESC);
        const Descriptor *k = matmul.optional(CUDNN_ATTR_OPERATION_MATMUL_GEMM_K_OVERRIDE_DESC);
        auto bind_operand = [&](Name name, const Descriptor *rows, const Descriptor *cols) {
            Tensor operand = matmul.child(name);
            if (const Descriptor *length = operand.sequence_axis() == 2 ? rows : cols) lengths[operand.id] = length;
        };
        bind_operand(CUDNN_ATTR_OPERATION_MATMUL_ADESC, m, k);
        bind_operand(CUDNN_ATTR_OPERATION_MATMUL_BDESC, k, n);
        bind_operand(CUDNN_ATTR_OPERATION_MATMUL_CDESC, m, n);
    }
};

float apply(int64_t mode, float x, float b, float t) {
    switch (mode) {
    case CUDNN_POINTWISE_IDENTITY: return x;
    case CUDNN_POINTWISE_ADD: return x + b;
    case CUDNN_POINTWISE_SUB: return x - b;
    case CUDNN_POINTWISE_MUL: return x * b;
    case CUDNN_POINTWISE_DIV: return x / b;
    case CUDNN_POINTWISE_EXP: return expf(x);
    case CUDNN_POINTWISE_LOG: return logf(x);
    case CUDNN_POINTWISE_CMP_LT: return x < b;
    case CUDNN_POINTWISE_CMP_GT: return x > b;
    case CUDNN_POINTWISE_CMP_GE: return x >= b;
    case CUDNN_POINTWISE_LOGICAL_AND: return x && b;
    case CUDNN_POINTWISE_BINARY_SELECT: return t ? x : b;
    default: fail("pointwise mode %ld is not simulated", mode);
    }
}

class Slot {
    const Bound &bound;
    int64_t slot, shortest = INT64_MAX, longest = 0;
    std::map<int64_t, Values> known;

    // Visits each element of `values` with its place in the tensor's memory.
    template <class Visit> void walk(const Tensor &tensor, Values &values, Visit visit) const {
        int64_t start = slot * tensor.strides[0], stride = tensor.strides[tensor.sequence_axis()];
        if (tensor.offsets) {
            // Where the heads of a group are kept apart, cuDNN scales the offsets that they borrow.
            Tensor offsets = *tensor.offsets;
            int64_t scale = stride / bound.offset_units.at(offsets.id);
            start = bound.integer(offsets, slot) * scale;
            int64_t length = values.shape[tensor.sequence_axis() - 1];
            REQUIRE(start + length * stride <= bound.integer(offsets, slot + 1) * scale, "slot %ld overlaps the next", slot);
        }
        values.each([&](Axes at, float &value) {
            int64_t index = start + at[0] * tensor.strides[1] + at[1] * tensor.strides[2] + at[2] * tensor.strides[3];
            char *address = bound.addresses.at(tensor.id) + index * tensor.element_bytes();
            check_access(address, tensor.element_bytes());
            visit(address, value);
        });
    }

    Axes shape_in_memory(const Tensor &tensor, int64_t length) const {
        Axes shape = {tensor.dims[1], tensor.dims[2], tensor.dims[3]};
        REQUIRE(length <= shape[tensor.sequence_axis() - 1], "slot %ld is longer than tensor %ld", slot, tensor.id);
        shape[tensor.sequence_axis() - 1] = length;
        return shape;
    }

    int64_t length_in_matmul(const Tensor &tensor) const {
        REQUIRE(bound.lengths.count(tensor.id), "no matmul gives tensor %ld a length", tensor.id);
        return bound.integer(*bound.lengths.at(tensor.id), slot);
    }

    // A tensor that is applied element by element to other values has as many rows as those.
    const Values &input(const Tensor &tensor, const Values *applied_to = nullptr) {
        if (known.count(tensor.id)) return known[tensor.id];
        REQUIRE(!tensor.is_virtual, "tensor %ld is read before it is written", tensor.id);
        bool is_float = tensor.type == CUDNN_DATA_FLOAT || tensor.type == CUDNN_DATA_BFLOAT16;
        auto length = [&] { return applied_to ? applied_to->shape[1] : length_in_matmul(tensor); };
        Values values(tensor.by_value || !is_float ? Axes{1, 1, 1} : shape_in_memory(tensor, length()));
        if (tensor.by_value) values.data[0] = bound.scalars.at(tensor.id);
        else if (!is_float) values.data[0] = bound.integer(tensor, slot);
        else walk(tensor, values, [&](char *at, float &value) { value = read(at, 0, tensor.type == CUDNN_DATA_BFLOAT16); });
        return known[tensor.id] = std::move(values);
    }

    void output(const Tensor &tensor, Values values) {
        bool is_bf16 = tensor.type == CUDNN_DATA_BFLOAT16;
        if (tensor.is_virtual) {
            for (float &value : values.data) value = is_bf16 ? rounded(value, 7) : value;
            known[tensor.id] = std::move(values);
            return;
        }
        int64_t length = values.shape[tensor.sequence_axis() - 1];
        REQUIRE(values.shape == shape_in_memory(tensor, length), "the result does not fit tensor %ld", tensor.id);
        walk(tensor, values, [&](char *at, float &value) { write(at, 0, is_bf16, value); });
    }

    void pointwise(const Descriptor &operation) {
        const Descriptor &settings = operation.child(CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR);
        int64_t mode = settings.number(CUDNN_ATTR_POINTWISE_MODE, CUDNN_TYPE_POINTWISE_MODE);
        const Values &x = input(operation.child(CUDNN_ATTR_OPERATION_POINTWISE_XDESC));
        auto operand = [&](Name name) -> const Values & { return operation.optional(name) ? input(operation.child(name), &x) : x; };
        const Values &b = operand(CUDNN_ATTR_OPERATION_POINTWISE_BDESC), &t = operand(CUDNN_ATTR_OPERATION_POINTWISE_TDESC);
        Values y = x;
        if (mode == CUDNN_POINTWISE_GEN_INDEX) {
            int64_t axis = settings.numbers(CUDNN_ATTR_POINTWISE_AXIS)[0];
            y.each([&](Axes at, float &value) { value = at.at(axis - 1); });
        } else {
            y.each([&](Axes at, float &value) { value = apply(mode, value, b.get(at, x.shape[0]), t.get(at, x.shape[0])); });
        }
        output(operation.child(CUDNN_ATTR_OPERATION_POINTWISE_YDESC), std::move(y));
    }

    void matmul(const Descriptor &operation) {
        Tensor left = operation.child(CUDNN_ATTR_OPERATION_MATMUL_ADESC), right = operation.child(CUDNN_ATTR_OPERATION_MATMUL_BDESC);
        const Values &a = input(left), &b = input(right);
        // Without an override, the matmul would run over the whole axis, into the next slot's tokens.
        auto size = [&](Name name, int64_t whole) { return operation.optional(name) ? bound.integer(operation.child(name), slot) : whole; };
        int64_t m = size(CUDNN_ATTR_OPERATION_MATMUL_GEMM_M_OVERRIDE_DESC, left.dims[2]);
        int64_t n = size(CUDNN_ATTR_OPERATION_MATMUL_GEMM_N_OVERRIDE_DESC, right.dims[3]);
        int64_t k = size(CUDNN_ATTR_OPERATION_MATMUL_GEMM_K_OVERRIDE_DESC, left.dims[3]);
        REQUIRE(a.shape[1] == m && a.shape[2] == k && b.shape[1] == k && b.shape[2] == n, "a product's sizes disagree");
        Values c({a.shape[0], m, n});
        for (int64_t head = 0; head < a.shape[0]; head++)
            for (int64_t row = 0; row < m; row++)
                for (int64_t i = 0; i < k; i++) {
                    // Tensor cores take bf16, whatever the type of an intermediate.
                    float factor = rounded(a.data[(head * m + row) * k + i], 7), *sums = &c.data[(head * m + row) * n];
                    const float *terms = &b.data[b.index({head, i, 0}, a.shape[0])];
                    for (int64_t col = 0; col < n; col++) sums[col] += factor * terms[col];
                }
        output(operation.child(CUDNN_ATTR_OPERATION_MATMUL_CDESC), std::move(c));
    }

    void reduction(const Descriptor &operation) {
        int64_t mode = operation.child(CUDNN_ATTR_OPERATION_REDUCTION_DESC).number(CUDNN_ATTR_REDUCTION_OPERATOR, CUDNN_TYPE_REDUCTION_OPERATOR_TYPE);
        REQUIRE(mode == CUDNN_REDUCE_TENSOR_ADD || mode == CUDNN_REDUCE_TENSOR_MAX, "reduction %ld is not simulated", mode);
        Values x = input(operation.child(CUDNN_ATTR_OPERATION_REDUCTION_XDESC));
        Tensor out = operation.child(CUDNN_ATTR_OPERATION_REDUCTION_YDESC);
        Values y({out.dims[1], std::min(out.dims[2], x.shape[1]), std::min(out.dims[3], x.shape[2])});
        if (mode == CUDNN_REDUCE_TENSOR_MAX) y.data.assign(y.data.size(), -INFINITY);
        x.each([&](Axes at, float &value) {
            float &total = y.data[y.index(at, x.shape[0])];
            total = mode == CUDNN_REDUCE_TENSOR_MAX ? fmaxf(total, value) : total + value;
        });
        output(out, std::move(y));
    }

    // A reshape views the same memory under other strides, so it transposes if the last two have changed places.
    void reshape(const Descriptor &operation) {
        Tensor from = operation.child(CUDNN_ATTR_OPERATION_RESHAPE_XDESC), to = operation.child(CUDNN_ATTR_OPERATION_RESHAPE_YDESC);
        const Values &x = input(from);
        if (from.dims == to.dims && from.strides == to.strides) return output(to, x);
        std::swap(from.dims[2], from.dims[3]);
        std::swap(from.strides[2], from.strides[3]);
        REQUIRE(from.dims == to.dims && from.strides == to.strides, "only reshapes that transpose are simulated");
        Values y({x.shape[0], x.shape[2], x.shape[1]});
        y.each([&](Axes at, float &value) { value = x.get({at[0], at[2], at[1]}, x.shape[0]); });
        output(to, std::move(y));
    }

    // A random bit depends only on the seed, the offset and the element's place in the whole tensor.
    void bernoulli(const Descriptor &operation) {
        const Descriptor &settings = operation.child(CUDNN_ATTR_OPERATION_RNG_DESC);
        int64_t distribution = settings.number(CUDNN_ATTR_RNG_DISTRIBUTION, CUDNN_TYPE_RNG_DISTRIBUTION);
        REQUIRE(distribution == CUDNN_RNG_DISTRIBUTION_BERNOULLI, "distribution %ld is not simulated", distribution);
        double probability = std::bit_cast<double>(settings.number(CUDNN_ATTR_RNG_BERNOULLI_DIST_PROBABILITY, CUDNN_TYPE_DOUBLE));
        uint64_t seed = bound.integer(operation.child(CUDNN_ATTR_OPERATION_RNG_SEED), 0);
        uint64_t offset = bound.integer(operation.child(CUDNN_ATTR_OPERATION_RNG_OFFSET_DESC), 0);
        Tensor out = operation.child(CUDNN_ATTR_OPERATION_RNG_YDESC);
        Values y({out.dims[1], longest, longest});
        y.each([&](Axes at, float &value) {
            uint64_t x = seed ^ (offset + slot * out.strides[0] + at[0] * out.strides[1] + at[1] * out.strides[2] + at[2]);
            for (int round = 0; round < 3; round++) x = (x ^ x >> 32) * 0xd6e8feb86659fd93;
            value = (x >> 11) * 0x1p-53 < probability;
        });
        output(out, std::move(y));
    }

  public:
    Slot(const Bound &bound, int64_t slot) : bound(bound), slot(slot) {
        for (auto [id, lengths] : bound.lengths) {
            shortest = std::min(shortest, bound.integer(*lengths, slot));
            longest = std::max(longest, bound.integer(*lengths, slot));
        }
    }

    void run() {
        REQUIRE(shortest > 0 || !fault("cudnn-9.19"), "slot %ld is empty, which this version does not support", slot);
        if (longest == 0) return;
        REQUIRE(shortest > 0, "slot %ld is empty on only one of its axes, which is not simulated", slot);
        for (const Shared &operation : bound.operations()) {
            switch (operation->kind) {
            case CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR: pointwise(*operation); break;
            case CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR: matmul(*operation); break;
            case CUDNN_BACKEND_OPERATION_REDUCTION_DESCRIPTOR: reduction(*operation); break;
            case CUDNN_BACKEND_OPERATION_RESHAPE_DESCRIPTOR: reshape(*operation); break;
            case CUDNN_BACKEND_OPERATION_RNG_DESCRIPTOR: bernoulli(*operation); break;
            default: fail("operation %d is not simulated", operation->kind);
            }
        }
    }
};

// A kernel may clear or read all of a tensor that is not ragged, whatever the lengths.
void check_extent(const Bound &bound, const Tensor &tensor) {
    if (tensor.is_virtual || tensor.by_value || tensor.offsets) return;
    int64_t last = 0;
    for (int axis = 0; axis < 4; axis++) last += (tensor.dims[axis] - 1) * tensor.strides[axis];
    check_access(bound.addresses.at(tensor.id), (last + 1) * tensor.element_bytes());
}

} // namespace

std::function<void()> bind_graph(Shared graph, const std::map<int64_t, char *> &addresses) {
    Bound bound = {graph, addresses, {}, {}, {}};
    std::vector<const Descriptor *> tensors;
    for (const Shared &operation : bound.operations()) {
        for (const auto &[name, attribute] : operation->attributes) {
            const Descriptor &child = operation->child(name);
            if (child.kind == CUDNN_BACKEND_TENSOR_DESCRIPTOR) bound.bind(*tensors.emplace_back(&child));
        }
        if (operation->kind == CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR) bound.bind_lengths(*operation);
    }
    REQUIRE(!bound.lengths.empty(), "only graphs over sequences of given lengths are simulated");
    return [=] {
        for (const Descriptor *tensor : tensors) check_extent(bound, *tensor);
        int64_t slots = Tensor(*bound.lengths.begin()->second).dims[0];
        for (int64_t slot = 0; slot < slots; slot++) Slot(bound, slot).run();
    };
}

} // namespace sim
