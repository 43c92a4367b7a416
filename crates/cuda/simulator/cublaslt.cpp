// D = alpha · op(A) · op(B) + beta · C + bias, column-major, as the descriptors say.
#include <cublasLt.h>

#include <array>

#include "simulator.h"

using namespace sim;

namespace {

struct Operation {
    cublasComputeType_t compute;
    std::array<int32_t, 2> transposes = {CUBLAS_OP_N, CUBLAS_OP_N};
    uint32_t epilogue = CUBLASLT_EPILOGUE_DEFAULT;
    const void *bias = nullptr;
};

struct Layout {
    cudaDataType type;
    int64_t rows, cols, leading;
    int32_t batch_count = 1;
    int64_t batch_step = 0;

    bool is_bf16() const { return type == CUDA_R_16BF; }
    size_t element_bytes() const { return is_bf16() ? 2 : 4; }

    char *matrix(const void *base, int index) const {
        return const_cast<char *>(static_cast<const char *>(base)) + index * batch_step * element_bytes();
    }

    void check(const void *base) const {
        for (int64_t col = 0; col < cols; col++) {
            check_access(static_cast<const char *>(base) + col * leading * element_bytes(), rows * element_bytes());
        }
    }
};

struct Preference {
    uint64_t workspace_bytes = 0;
    uint32_t schemes = CUBLASLT_REDUCTION_SCHEME_MASK;
    std::array<uint32_t, 4> alignments = {256, 256, 256, 256};
};

// An algorithm counts on all that the heuristic was told.
struct Algorithm {
    Preference preference;
    uint32_t bias_alignment;
};
static_assert(sizeof(Algorithm) <= sizeof(cublasLtMatmulAlgo_t));

template <class T, class Handle> T &as(Handle handle) { return *reinterpret_cast<T *>(handle); }

template <class Handle, class T> cublasStatus_t create(Handle *handle, T value) {
    *handle = reinterpret_cast<Handle>(new T(value));
    return CUBLAS_STATUS_SUCCESS;
}

template <class T, class Handle> cublasStatus_t destroy(Handle handle) {
    delete &as<T>(handle);
    return CUBLAS_STATUS_SUCCESS;
}

template <class T> cublasStatus_t assign(T &field, const void *value, size_t bytes) {
    if (bytes != sizeof field) return CUBLAS_STATUS_INVALID_VALUE;
    memcpy(&field, value, bytes);
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t validate(const Operation &operation, const Layout &a, const Layout &b, const Layout &c, const Layout &d) {
    auto shape = [](const Layout &x, int32_t transpose) {
        return transpose == CUBLAS_OP_N ? std::pair(x.rows, x.cols) : std::pair(x.cols, x.rows);
    };
    auto [m, k] = shape(a, operation.transposes[0]);
    auto [depth, n] = shape(b, operation.transposes[1]);
    if (k != depth || d.rows != m || d.cols != n || c.rows != m || c.cols != n) return CUBLAS_STATUS_INVALID_VALUE;
    for (const Layout *x : {&a, &b, &c, &d}) {
        if (x->leading < x->rows || x->batch_count != d.batch_count) return CUBLAS_STATUS_INVALID_VALUE;
    }
    bool types = a.type == b.type && c.type == d.type && (d.type == a.type || d.type == CUDA_R_32F);
    bool compute = operation.compute == CUBLAS_COMPUTE_32F || (operation.compute == CUBLAS_COMPUTE_32F_FAST_TF32 && !a.is_bf16());
    return types && compute ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_NOT_SUPPORTED;
}

// Copies an operand as vectors along the summed axis, one after another.
std::vector<float> along_depth(const void *base, const Layout &layout, bool depth_is_rows, bool tf32) {
    layout.check(base);
    std::vector<float> values(layout.rows * layout.cols);
    for (int64_t col = 0; col < layout.cols; col++) {
        for (int64_t row = 0; row < layout.rows; row++) {
            float value = read(base, row + col * layout.leading, layout.is_bf16());
            values[depth_is_rows ? row + col * layout.rows : col + row * layout.cols] = tf32 ? rounded(value, 10) : value;
        }
    }
    return values;
}

float dot(const float *a, const float *b, int64_t len) {
    float total = 0;
#pragma omp simd reduction(+ : total)
    for (int64_t i = 0; i < len; i++) total += a[i] * b[i];
    return total;
}

} // namespace

size_t cublasLtGetVersion() { return CUBLAS_VERSION; }

const char *cublasLtGetStatusString(cublasStatus_t) { return "the simulated cuBLASLt refuses it"; }

cublasStatus_t cublasLtCreate(cublasLtHandle_t *handle) { return create(handle, current_gpu()); }

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t *handle, cublasComputeType_t compute, cudaDataType_t scale) {
    return scale == CUDA_R_32F ? create(handle, Operation{compute}) : CUBLAS_STATUS_NOT_SUPPORTED;
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t handle, cublasLtMatmulDescAttributes_t name,
                                              const void *value, size_t bytes) {
    Operation &operation = as<Operation>(handle);
    switch (name) {
    case CUBLASLT_MATMUL_DESC_TRANSA: return assign(operation.transposes[0], value, bytes);
    case CUBLASLT_MATMUL_DESC_TRANSB: return assign(operation.transposes[1], value, bytes);
    case CUBLASLT_MATMUL_DESC_EPILOGUE: return assign(operation.epilogue, value, bytes);
    case CUBLASLT_MATMUL_DESC_BIAS_POINTER: return assign(operation.bias, value, bytes);
    default: fail("matmul attribute %d is not simulated", name);
    }
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t *handle, cudaDataType type, uint64_t rows,
                                          uint64_t cols, int64_t leading) {
    REQUIRE(type == CUDA_R_32F || type == CUDA_R_16BF, "type %d is not simulated", type);
    return create(handle, Layout{type, int64_t(rows), int64_t(cols), leading});
}

cublasStatus_t cublasLtMatrixLayoutSetAttribute(cublasLtMatrixLayout_t handle, cublasLtMatrixLayoutAttribute_t name,
                                                const void *value, size_t bytes) {
    switch (name) {
    case CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT: return assign(as<Layout>(handle).batch_count, value, bytes);
    case CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET: return assign(as<Layout>(handle).batch_step, value, bytes);
    default: fail("layout attribute %d is not simulated", name);
    }
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t *handle) { return create(handle, Preference{}); }

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t handle,
                                                    cublasLtMatmulPreferenceAttributes_t name, const void *value,
                                                    size_t bytes) {
    Preference &preference = as<Preference>(handle);
    switch (name) {
    case CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES: return assign(preference.workspace_bytes, value, bytes);
    case CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK: return assign(preference.schemes, value, bytes);
    case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES: return assign(preference.alignments[0], value, bytes);
    case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES: return assign(preference.alignments[1], value, bytes);
    case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES: return assign(preference.alignments[2], value, bytes);
    case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES: return assign(preference.alignments[3], value, bytes);
    default: fail("preference %d is not simulated", name);
    }
}

cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t handle) { return destroy<Operation>(handle); }
cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t handle) { return destroy<Layout>(handle); }
cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t handle) { return destroy<Preference>(handle); }

// The library promises no algorithm for any given problem. This one has none, in either of the two ways of saying
// so, for a bias beside misaligned operands and for a matmul of one element.
cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t, cublasLtMatmulDesc_t handle, cublasLtMatrixLayout_t a,
                                              cublasLtMatrixLayout_t b, cublasLtMatrixLayout_t c,
                                              cublasLtMatrixLayout_t d, cublasLtMatmulPreference_t wishes, int wanted,
                                              cublasLtMatmulHeuristicResult_t results[], int *found) {
    const Operation &operation = as<Operation>(handle);
    const Preference &preference = as<Preference>(wishes);
    *found = 0;
    if (auto status = validate(operation, as<Layout>(a), as<Layout>(b), as<Layout>(c), as<Layout>(d))) return status;
    if (operation.epilogue == CUBLASLT_EPILOGUE_BIAS && preference.alignments[0] < 16) return CUBLAS_STATUS_NOT_SUPPORTED;
    if (wanted < 1 || as<Layout>(d).rows * as<Layout>(d).cols == 1) return CUBLAS_STATUS_SUCCESS;
    Algorithm algorithm = {preference, 1u << __builtin_ctzl(uintptr_t(operation.bias) | 256)};
    results[0] = {};
    results[0].workspaceSize = preference.workspace_bytes;
    memcpy(&results[0].algo, &algorithm, sizeof algorithm);
    *found = 1;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t, cublasLtMatmulDesc_t handle, const void *alpha_pointer, const void *a,
                              cublasLtMatrixLayout_t a_handle, const void *b, cublasLtMatrixLayout_t b_handle,
                              const void *beta_pointer, const void *c, cublasLtMatrixLayout_t c_handle, void *d,
                              cublasLtMatrixLayout_t d_handle, const cublasLtMatmulAlgo_t *chosen, void *workspace,
                              size_t workspace_bytes, cudaStream_t stream) {
    Operation operation = as<Operation>(handle);
    Layout a_layout = as<Layout>(a_handle), b_layout = as<Layout>(b_handle);
    Layout c_layout = as<Layout>(c_handle), d_layout = as<Layout>(d_handle);
    if (auto status = validate(operation, a_layout, b_layout, c_layout, d_layout)) return status;
    Algorithm algorithm;
    memcpy(static_cast<void *>(&algorithm), chosen, sizeof algorithm);
    const void *operands[] = {a, b, c, d};
    const Layout *layouts[] = {&a_layout, &b_layout, &c_layout, &d_layout};
    for (int i = 0; i < 4; i++) {
        uintptr_t addresses = uintptr_t(operands[i]) | uintptr_t(layouts[i]->matrix(operands[i], 1));
        REQUIRE(addresses % algorithm.preference.alignments[i] == 0, "operand %c is misaligned", 'A' + i);
    }
    // An algorithm that the heuristic offered may still be refused, as here for any bias beside seven rows.
    if (operation.epilogue == CUBLASLT_EPILOGUE_BIAS && d_layout.cols == 7) return CUBLAS_STATUS_NOT_SUPPORTED;
    if (fault("cublas-refuses")) return CUBLAS_STATUS_NOT_SUPPORTED;
    REQUIRE(uintptr_t(operation.bias) % std::max(algorithm.bias_alignment, 16u) == 0, "the bias is misaligned");
    REQUIRE(workspace_bytes >= algorithm.preference.workspace_bytes && uintptr_t(workspace) % 256 == 0, "bad workspace");
    REQUIRE(c != d || c_layout.leading == d_layout.leading, "C is D, with another layout");
    REQUIRE(!gpu_can_reach(alpha_pointer) && !gpu_can_reach(beta_pointer), "alpha and beta belong on the host");
    REQUIRE(operation.epilogue == CUBLASLT_EPILOGUE_DEFAULT || operation.epilogue == CUBLASLT_EPILOGUE_BIAS,
            "epilogue %u is not simulated", operation.epilogue);
    float alpha = *static_cast<const float *>(alpha_pointer), beta = *static_cast<const float *>(beta_pointer);
    // The fault transposes a square operand, so that no shape gives it away.
    if (fault("swapped-transpose") && a_layout.rows == a_layout.cols) operation.transposes[0] ^= CUBLAS_OP_T;

    auto multiply = [=](const void *a, const void *b, const void *c, void *d) {
        bool tf32 = operation.compute == CUBLAS_COMPUTE_32F_FAST_TF32, biased = operation.epilogue == CUBLASLT_EPILOGUE_BIAS;
        trace(tf32 ? "cuBLASLt TF32" : "cuBLASLt");
        std::vector<float> left = along_depth(a, a_layout, operation.transposes[0] != CUBLAS_OP_N, tf32);
        std::vector<float> right = along_depth(b, b_layout, operation.transposes[1] == CUBLAS_OP_N, tf32);
        int64_t m = d_layout.rows, n = d_layout.cols, k = left.size() / m;
        bool is_bf16 = d_layout.is_bf16();
        clobber(workspace, workspace_bytes);
        d_layout.check(d);
        if (beta != 0) c_layout.check(c);
        if (biased) check_access(operation.bias, m * d_layout.element_bytes());
        for (int64_t col = 0; col < n; col++) {
            for (int64_t row = 0; row < m; row++) {
                float value = alpha * dot(&left[row * k], &right[col * k], k);
                if (beta != 0) value += beta * read(c, row + col * c_layout.leading, is_bf16);
                if (biased) value += read(operation.bias, row, is_bf16);
                write(d, row + col * d_layout.leading, is_bf16, value);
            }
        }
    };
    enqueue(stream, "cublasLtMatmul", [=] {
        for (int i = 0; i < d_layout.batch_count; i++) {
            multiply(a_layout.matrix(a, i), b_layout.matrix(b, i), c_layout.matrix(c, i), d_layout.matrix(d, i));
        }
        // The back end's row-major output is the transpose of D.
        int64_t depth = operation.transposes[0] == CUBLAS_OP_N ? a_layout.cols : a_layout.rows;
        std::string shape = d_layout.batch_count > 1 ? std::to_string(d_layout.batch_count) + " x " : "";
        count("GEMM", shape + std::to_string(d_layout.cols) + " x " + std::to_string(d_layout.rows) + " x " + std::to_string(depth));
    });
    return CUBLAS_STATUS_SUCCESS;
}
