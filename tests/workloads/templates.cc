// Burns its time in a function whose name has every kind of bracket.
#include <map>

#include "workload.h"

namespace shapes {
template <typename Key, int Sides> struct Polygon {
    FRAME void operator()(const std::map<Key, int> *unused, void (*callback)(int)) const {
        burn(unused == nullptr && callback == nullptr ? 0.3 : 0.0);
    }
};
}  // namespace shapes

int main() {
    shapes::Polygon<long, 5>()(nullptr, nullptr);
    return 0;
}
