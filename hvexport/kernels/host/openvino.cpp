// Each program as an operation of OpenVINO. Its C++ interface changes with every release, so this
// file is compiled against the OpenVINO that will load it, and linked with the kernels' archive.
#include <openvino/core/op_extension.hpp>
#include <openvino/core/parallel.hpp>
#include <openvino/op/op.hpp>

extern "C" {
#include "region.h"
}

namespace {

void check(const char *failure) { OPENVINO_ASSERT(!failure, "hvexport: ", failure); }

ov::element::Type element_type(const Port &port) {
    switch (port.element_type) {
    case 2: return ov::element::u8;
    case 6: return ov::element::i32;
    case 7: return ov::element::i64;
    default: return ov::element::f32;
    }
}

const ov::DiscreteTypeInfo &type_of(const Program &program) {
    static const auto types = [] {
        std::vector<ov::DiscreteTypeInfo> all;
        for (int64_t n = 0; n < program_count; n++)
            all.emplace_back(programs[n].name, "extension", &ov::op::Op::get_type_info_static());
        return all;
    }();
    return types[&program - programs];
}

void parallel_for(void *, void (*work)(void *, size_t), size_t most, void *data) {
    int threads = std::min<int>(most, parallel_get_max_threads());
    ov::parallel_nt_static(threads, [&](int index, int) { work(data, index); });
}

class FusedRegion : public ov::op::Op {
public:
    FusedRegion(const ov::OutputVector &inputs, const Program &program,
                std::shared_ptr<Region> region)
        : Op(inputs), program(program), region(std::move(region)) {
        constructor_validate_and_infer_types();
    }

    const ov::DiscreteTypeInfo &get_type_info() const override { return type_of(program); }
    bool visit_attributes(ov::AttributeVisitor &) override { return true; }
    bool has_evaluate() const override { return true; }

    std::shared_ptr<ov::Node> clone_with_new_inputs(const ov::OutputVector &inputs) const override {
        return std::make_shared<FusedRegion>(inputs, program, region);
    }

    void validate_and_infer_types() override {
        OPENVINO_ASSERT(get_input_size() == size_t(program.input_count + 1));
        ov::Dimension samples = 1;
        for (int64_t n = 0; n < program.input_count; n++) {
            const Port &port = program.inputs[n];
            const auto &shape = get_input_partial_shape(n + 1);
            OPENVINO_ASSERT(get_input_element_type(n + 1).compatible(element_type(port)),
                            "hvexport: compile the model with INFERENCE_PRECISION_HINT f32");
            if (port.batched)
                samples = shape.is_static() ? shape[0].get_length() / port.shape[0] : -1;
        }
        for (int64_t n = 0; n < program.output_count; n++)
            set_output_type(n, element_type(program.outputs[n]), output_shape(n, samples));
    }

    bool evaluate(ov::TensorVector &outputs, const ov::TensorVector &inputs) const override {
        std::vector<const void *> sources;
        std::vector<int64_t> bytes;
        for (const ov::Tensor &tensor : inputs) {
            sources.push_back(tensor.data());
            bytes.push_back(tensor.get_byte_size());
        }
        int64_t samples;
        check(region_samples(&program, bytes.data(), &samples));
        std::vector<void *> results;
        for (int64_t n = 0; n < program.output_count; n++) {
            outputs[n].set_shape(output_shape(n, samples).to_shape());
            results.push_back(outputs[n].data());
        }
        Tensors tensors = {sources.data(), bytes.data(), results.data()};
        check(region_run(region.get(), tensors, parallel_for, nullptr));
        return true;
    }

private:
    ov::PartialShape output_shape(int64_t n, ov::Dimension samples) const {
        const Port &port = program.outputs[n];
        ov::PartialShape shape(ov::Shape(port.shape, port.shape + port.rank));
        if (port.batched) shape[0] *= samples;
        return shape;
    }

    const Program &program;
    std::shared_ptr<Region> region;
};

class FusedRegionExtension : public ov::BaseOpExtension {
public:
    explicit FusedRegionExtension(const Program &program) : program(program) {}

    const ov::DiscreteTypeInfo &get_type_info() const override { return type_of(program); }
    std::vector<ov::Extension::Ptr> get_attached_extensions() const override { return {}; }

    ov::OutputVector create(const ov::OutputVector &inputs, ov::AttributeVisitor &) const override {
        Region *region;
        check(region_create(&program, &region));
        std::shared_ptr<Region> shared(region, region_destroy);
        return std::make_shared<FusedRegion>(inputs, program, shared)->outputs();
    }

private:
    const Program &program;
};

std::vector<ov::Extension::Ptr> all_extensions() {
    std::vector<ov::Extension::Ptr> all;
    for (int64_t n = 0; n < program_count; n++)
        all.push_back(std::make_shared<FusedRegionExtension>(programs[n]));
    return all;
}

}  // namespace

OPENVINO_CREATE_EXTENSIONS(all_extensions())
