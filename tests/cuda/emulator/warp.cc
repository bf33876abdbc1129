// Runs a kernel's blocks one after another. A block is one warp, whose lanes take turns between barriers.
#include <array>
#include <numeric>
#include <random>

#include "instructions.h"

// The opcodes that steer a lane. All others are indices of handlers.
enum { BRANCH = -1, RETURN = -2, EXIT = -3, BARRIER = -4, SHUFFLE_INDEX = -5, SHUFFLE_XOR = -6 };

// But for LOCKSTEP, each lane runs alone as far as its next barrier, which a real warp is free to do.
enum Order { LOCKSTEP, FORWARD, BACKWARD, SHUFFLED };

// As __init__.py fills it.
struct Launch {
    const Instruction *code;
    const u64 *registers;  // The first value of each.
    const u8 *parameters;
    const Range *global;
    s64 register_count, parameter_offset, parameter_bytes, range_count, local_bytes, shared_bytes;
    s64 entry, blocks, threads, order, finds_races, most_cycles;
    s64 cycles, stopped_at;  // Results: the longest block's, and the instruction at a fault.
};

static const Table table;
static const std::vector<Handler> handlers = [] {
    std::vector<Handler> all;
    for (const auto &[name, handler] : table) all.push_back(handler);
    return all;
}();

// Each lane's bit, as a table, which makes better vector code than a shift.
static constexpr auto BIT = [] {
    std::array<u64, WARP> bits;
    for (int l = 0; l < WARP; l++) bits[l] = u64(1) << l;
    return bits;
}();

class Warp {
    Launch &launch;
    Machine m;
    s64 next[WARP];  // Each lane's next instruction.
    Lanes running, waiting;
    std::mt19937 random;

    Lanes guarded(const Instruction &i, Lanes lanes) {
        const u64 *predicate = m[i.guard];
        u64 set = 0;
        each_lane(lanes, [&](int l) { set |= -u64(predicate[l] != 0) & BIT[l]; });
        return lanes & (i.guard_is ? set : ~set);
    }

    void park(Lanes lanes, s64 at) {
        each_lane(lanes, [&](int l) { next[l] = at; });
    }

    Lanes those_at(Lanes lanes, s64 at) {
        u64 found = 0;
        each_lane(lanes, [&](int l) { found |= -u64(next[l] == at) & BIT[l]; });
        return found;
    }

    // Runs lanes that are at one instruction, until they part, wait or end.
    [[gnu::flatten]] void run(Lanes lanes, s64 &at) {
        for (;; at++) {
            const Instruction &i = launch.code[at];
            const Lanes active = i.guard == DISCARD ? lanes : guarded(i, lanes);
            m.clock++;
            if (!active) continue;
            if (i.opcode >= 0) {
                handlers[i.opcode](m, i, active);
                continue;
            }
            if (m.clock > u64(launch.most_cycles)) throw Fault("the watchdog ended a launch that was too long");
            if (i.opcode == BRANCH && active == lanes) {
                at = i.offset - 1;
                continue;
            }
            park(lanes & ~active, at + 1);
            if (i.opcode == BRANCH) park(active, i.offset);
            else if (i.opcode == RETURN) each_lane(active, [&](int l) { next[l] = m[i.operand[0]][l]; });
            else if (i.opcode == EXIT) running &= ~active;
            else park(active, at), running &= ~active, waiting |= active;
            return;
        }
    }

    // A shuffle makes the lanes wait for each other, but it does not order their memory accesses.
    void release(s64 &at) {
        const Instruction &i = launch.code[at = next[0]];
        if (waiting != ALL || those_at(ALL, at) != ALL) throw Fault("the lanes are not all at one barrier");
        if (i.opcode == BARRIER) {
            m.races.barrier();
        } else {
            const Register given = m.registers[i.operand[1]];
            const u64 *by = m[i.operand[2]];
            assign(m[i.operand[0]], ALL, [&](int l) { return given.lane[(i.opcode == SHUFFLE_XOR ? l ^ by[l] : by[l]) % WARP]; });
        }
        park(ALL, at + 1), running = ALL, waiting = 0;
    }

    void take_turns() {
        int turns[WARP];
        std::iota(turns, turns + WARP, 0);
        if (launch.order == BACKWARD) std::reverse(turns, turns + WARP);
        if (launch.order == SHUFFLED) std::shuffle(turns, turns + WARP, random);
        for (const int lane : turns)
            while (running >> lane & 1) {
                launch.stopped_at = next[lane];
                run(launch.order == LOCKSTEP ? those_at(running, next[lane]) : 1u << lane, launch.stopped_at);
            }
    }

    void begin(s64 block) {
        for (Register &word : m.local) std::fill_n(word.lane, WARP, POISON);
        std::fill(m.shared.begin(), m.shared.end(), POISON);
        for (int l = 0; l < WARP; l++) {
            m[THREAD_INDEX][l] = l, m[BLOCK_INDEX][l] = block, m[BLOCK_SIZE][l] = launch.threads;
            for (s64 at = 0; at < launch.parameter_bytes; at += 8)
                memcpy(m.locate(LOCAL + launch.parameter_offset + at, 8, l), launch.parameters + at, 8);
        }
        m.clock = 0, m.races.barrier(), park(ALL, launch.entry);
        running = ALL >> (WARP - launch.threads), waiting = 0;
    }

  public:
    explicit Warp(Launch &l) : launch(l) {
        m.registers.resize(l.register_count), m.local.resize((l.local_bytes + 7) / 8);
        for (s64 r = 0; r < l.register_count; r++) std::fill_n(m[r], WARP, l.registers[r]);
        m.shared.resize((l.shared_bytes + 7) / 8), m.shared_bytes = l.shared_bytes;
        m.global.assign(l.global, l.global + l.range_count), m.finds_races = l.finds_races;
    }

    void run_block(s64 block) {
        for (begin(block), take_turns(); waiting; take_turns()) release(launch.stopped_at);
        launch.cycles = std::max<s64>(launch.cycles, m.clock);
    }
};

// The names of the handlers, in their order and separated by spaces.
extern "C" const char *instruction_names() {
    static std::string names;
    if (names.empty())
        for (const auto &[name, handler] : table) names += name + " ";
    return names.c_str();
}

// Null, or what went wrong.
extern "C" const char *launch_kernel(Launch *launch) {
    static thread_local std::string message;
    try {
        Warp warp(*launch);
        for (s64 block = 0; block < launch->blocks; block++) warp.run_block(block);
        return nullptr;
    } catch (const Fault &fault) {
        return (message = fault.what()).c_str();
    }
}
