// Reads settings and images on stdin, and writes each tensor's shape and bytes on stdout.
#include <iostream>

#include "hvexport_model.h"

using namespace hvexport;

template <class Enum> Enum next() {
    int index = 0;
    std::cin >> index;
    return static_cast<Enum>(index);
}

int main() {
    for (Preprocessing p; std::cin >> p.height >> p.width >> p.channels;) {
        for (double *values : {p.mean, p.std, p.fill}) std::cin >> values[0] >> values[1] >> values[2];
        std::cin >> p.crop >> p.bgr >> p.anchor_top_left >> p.max_side >> p.multiple >> p.rounds_as_timm >> p.uint8_input;
        p.crop_mode = next<CropMode>();
        p.interpolation = next<Interpolation>();
        p.to_multiple = next<ToMultiple>();
        Image image{};
        image.pixels = next<Pixels>();
        std::cin >> image.height >> image.width >> image.stride;
        std::vector<std::uint8_t> pixels(image.height * image.stride);
        std::cin.ignore().read(reinterpret_cast<char *>(pixels.data()), pixels.size());
        image.data = pixels.data();
        const Tensor tensor = preprocess({image}, p);
        const Geometry where = geometry(image.width, image.height, p);
        for (auto length : tensor.shape()) std::cout << length << ' ';
        std::cout << where.x.in_image(3) << ' ' << where.y.in_image(5) << '\n';
        std::cout.write(static_cast<const char *>(tensor.bytes()), tensor.byte_size()).flush();
    }
}
