// One warp's registers and memory. Every access is checked for its bounds and alignment, and optionally for races.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <string>
#include <unordered_map>
#include <vector>

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using s8 = int8_t;
using s16 = int16_t;
using s32 = int32_t;
using s64 = int64_t;
using f32 = float;
using f64 = double;

constexpr int WARP = 32;
using Lanes = u32;  // A bit for each.
constexpr Lanes ALL = ~0u;

// Generic addresses. Global ones are the host's own, and lie below both.
constexpr u64 LOCAL = u64(1) << 60, SHARED = u64(1) << 61;
constexpr u64 POISON = 0x7ff8dead7ff8dead;  // A NaN in both precisions, and an absurd count or address.

struct Fault : std::runtime_error {
    using std::runtime_error::runtime_error;
};

struct alignas(64) Register {
    u64 lane[WARP];
};

struct Range {
    u64 begin, end;
};

// The numbers of the first registers, as ptx.py has them.
enum { DISCARD, THREAD_INDEX, BLOCK_INDEX, BLOCK_SIZE, CARRY };

template <class T> T as(u64 bits) {
    T value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

// Signed numbers are extended, since PTX may load or convert one into a wider register.
template <class T> u64 bits_of(T value) {
    if constexpr (std::is_same_v<T, f64>) return __builtin_bit_cast(u64, value);
    else if constexpr (std::is_same_v<T, f32>) return __builtin_bit_cast(u32, value);
    else return u64(value);
}

template <class Body> void in_turn(Lanes lanes, Body body) {
    for (; lanes; lanes &= lanes - 1) body(__builtin_ctz(lanes));
}

template <int count, class Body> void first_lanes(Body body) {
#pragma GCC ivdep
    for (int l = 0; l < count; l++) body(l);
}

// For a body whose lanes do not depend on each other. The usual sets of lanes get vector code.
template <class Body> void each_lane(Lanes lanes, Body body) {
    if (lanes == ALL) first_lanes<WARP>(body);
    else if (lanes == ALL >> WARP / 2) first_lanes<WARP / 2>(body);
    else in_turn(lanes, body);
}

// Between two barriers, no lane may read what only others wrote, or change what others read or wrote.
class RaceDetector {
    struct Use {
        Lanes readers, writers;
    };
    std::unordered_map<u64, Use> words;

  public:
    void barrier() {
        if (!words.empty()) words = {};
    }

    void read(u64 address, int size, int lane) {
        for (u64 word = address / 4; word <= (address + size - 1) / 4; word++) {
            Use &use = words[word];
            if (use.writers && !(use.writers >> lane & 1)) throw Fault("a race: a lane reads what another wrote");
            use.readers |= 1u << lane;
        }
    }

    void write(u64 address, int size, int lane, bool changes) {
        for (u64 word = address / 4; word <= (address + size - 1) / 4; word++) {
            Use &use = words[word];
            if (changes && (use.readers | use.writers) & ~(1u << lane))
                throw Fault("a race: a lane changes what another has used");
            use.writers |= 1u << lane;
        }
    }
};

struct Machine {
    std::vector<Register> registers;
    std::vector<Register> local;  // As on a GPU, the lanes' copies of each word lie side by side.
    std::vector<u64> shared;
    u64 shared_bytes;
    std::vector<Range> global;  // In order.
    Range recent = {0, 0};
    bool finds_races;
    RaceDetector races;
    u64 clock = 0;  // Instructions issued.

    u64 *operator[](int number) { return registers[number].lane; }

    static bool is_local(u64 address) { return address >= LOCAL && address < SHARED; }

    Register &local_word(u64 address) {
        if ((address - LOCAL) / 8 >= local.size()) throw Fault("an access beyond local memory");
        return local[(address - LOCAL) / 8];
    }

    // Where these bytes of shared or global memory are, or null.
    u8 *find(u64 address, u64 size) {
        if (address >= SHARED) return address - SHARED + size <= shared_bytes ? (u8 *)shared.data() + (address - SHARED) : nullptr;
        if (address < recent.begin || address + size > recent.end) {
            auto after = std::partition_point(global.begin(), global.end(), [&](Range r) { return r.begin <= address; });
            if (after == global.begin() || address + size > after[-1].end) return nullptr;
            recent = after[-1];
        }
        return (u8 *)address;
    }

    u8 *locate(u64 address, int size, int lane) {
        if (is_local(address)) return (u8 *)&local_word(address).lane[lane] + address % 8;
        if (u8 *place = find(address, size)) return place;
        throw Fault(address >= SHARED ? "an access beyond shared memory" : "an access outside every live tensor on the device");
    }

    template <class T> T read(u64 address, int lane) {
        T value;
        memcpy(&value, locate(address, sizeof value, lane), sizeof value);
        if (finds_races && !is_local(address)) races.read(address, sizeof value, lane);
        return value;
    }

    template <class T> void write(u64 address, int lane, T value) {
        u8 *place = locate(address, sizeof value, lane);
        if (finds_races && !is_local(address))
            races.write(address, sizeof value, lane, memcmp(place, &value, sizeof value) != 0);
        memcpy(place, &value, sizeof value);
    }
};

// As ptx.py packs them. Operands are registers: a number is one that is never written.
struct Instruction {
    s32 opcode;
    s32 guard, guard_is;  // It runs in the lanes where that predicate has that value; with DISCARD, in all.
    s32 operand[5];       // The result, if there is one, comes first.
    s64 offset;           // Of an address; or where a branch goes.
    s64 alignment;
};

using Handler = void (*)(Machine &, const Instruction &, Lanes);
