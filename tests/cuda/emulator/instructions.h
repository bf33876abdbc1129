// What each PTX instruction computes. One that is not in this table cannot be loaded.
#pragma once

#include <cfenv>
#include <cmath>
#include <limits>
#include <map>

#include "machine.h"

// Sets the result in these lanes.
template <class Value> void assign(u64 *result, Lanes lanes, Value value) {
    each_lane(lanes, [&](int l) { result[l] = bits_of(value(l)); });
}

// The handler of a function without state, whose own parameters say how to read the operands.
template <class F, class R, class... T, size_t... I>
void apply(Machine &m, const Instruction &i, Lanes lanes, R (F::*)(T...) const, std::index_sequence<I...>) {
    const u64 *const in[] = {m[i.operand[1 + I]]...};
    assign(m[i.operand[0]], lanes, [&](int l) { return F{}(as<T>(in[I][l])...); });
}

template <class F, class R, class... T> auto indices(R (F::*)(T...) const) { return std::index_sequence_for<T...>{}; }

template <class F> [[gnu::flatten]] void pure(Machine &m, const Instruction &i, Lanes lanes) {
    apply(m, i, lanes, &F::operator(), indices(&F::operator()));
}

// Memory. The lanes' accesses are checked at once where they can be, which is a shortcut and changes nothing.

inline u64 address_of(const Instruction &i, u64 base) {
    if ((base + i.offset) & (i.alignment - 1)) throw Fault("a misaligned access");
    return base + i.offset;
}

// What the lanes of one instruction address.
struct Access {
    u64 first, spread = 0;  // The first lane's base, and at least the longest distance after it.
    u64 *word = nullptr;    // Set if all address one word of local memory.
    u8 *block = nullptr;    // Set if all lie within 64 kB after the first, in one tensor or in shared memory.

    Access(Machine &m, const Instruction &i, const u64 *base, Lanes lanes, int size) : first(base[__builtin_ctz(lanes)]) {
        each_lane(lanes, [&](int l) { spread |= base[l] - first; });
        if (m.is_local(first + i.offset)) word = spread ? nullptr : m.local_word(address_of(i, first)).lane;
        else if (!m.finds_races && !(spread >> 16) && !(spread & (i.alignment - 1)))
            block = m.find(address_of(i, first), spread + size);
    }
};

template <class T> [[gnu::flatten]] void load(Machine &m, const Instruction &i, Lanes lanes) {
    u64 *result = m[i.operand[0]];
    const u64 *base = m[i.operand[1]];
    const Access a(m, i, base, lanes, sizeof(T));
    const u64 shift = (a.first + i.offset) % 8 * 8;
    if (a.word) assign(result, lanes, [=](int l) { return T(a.word[l] >> shift); });
    else if (a.block && !a.spread) assign(result, lanes, [value = *(const T *)a.block](int) { return value; });
    else if (a.block) assign(result, lanes, [=](int l) { return *(const T *)(a.block + (base[l] - a.first)); });
    else in_turn(lanes, [&](int l) { result[l] = bits_of(m.read<T>(address_of(i, base[l]), l)); });
}

template <class T> [[gnu::flatten]] void store(Machine &m, const Instruction &i, Lanes lanes) {
    const u64 *value = m[i.operand[0]], *base = m[i.operand[1]];
    const Access a(m, i, base, lanes, sizeof(T));
    const u64 shift = (a.first + i.offset) % 8 * 8, others = ~(u64(T(-1)) << shift);
    if (a.word) assign(a.word, lanes, [=](int l) { return (a.word[l] & others) | u64(T(value[l])) << shift; });
    else if (a.block) in_turn(lanes, [=](int l) { *(T *)(a.block + (base[l] - a.first)) = T(value[l]); });
    else in_turn(lanes, [&](int l) { m.write(address_of(i, base[l]), l, T(value[l])); });
}

// Arithmetic that carries from one instruction to the next. `term` is what is added to the last operand.
template <class F, int terms, bool takes_carry, bool gives_carry, int sign>
void carrying(Machine &m, const Instruction &i, Lanes lanes) {
    each_lane(lanes, [&](int l) {
        const s64 first = F{}(u32(m[i.operand[1]][l]), u32(m[i.operand[2]][l]));
        const s64 sum = first + sign * (u32(m[i.operand[1 + terms]][l]) + s64(takes_carry && m[CARRY][l]));
        m[i.operand[0]][l] = u32(sum);
        if (gives_carry) m[CARRY][l] = sum >> 32 != 0;
    });
}

template <class T> T fma_rounded(int direction, T a, T b, T c) {
    fesetround(direction);
    volatile T x = a, result = std::fma(T(x), b, c);  // So that it stays between the two calls.
    fesetround(FE_TONEAREST);
    return result;
}

template <class Integer, class Float> Integer saturated(Float x) {
    using Limits = std::numeric_limits<Integer>;
    return x != x ? 0 : x <= Float(Limits::min()) ? Limits::min() : x >= Float(Limits::max()) ? Limits::max() : Integer(x);
}

template <class T> std::string suffix() {
    return (std::is_floating_point_v<T> ? ".f" : std::is_signed_v<T> ? ".s" : ".u") + std::to_string(8 * sizeof(T));
}

template <class... T> struct Types {
    template <class F> static void each(F f) { (f(T{}), ...); }
};
using Integers = Types<u8, s8, u16, s16, u32, s32, u64, s64>;
using Floats = Types<f32, f64>;

// ptx.py has already written .b and .pred as .u, and left out the modifiers that change no value.
struct Table : std::map<std::string, Handler> {
    template <class F> void add(const std::string &name, F) { (*this)[name] = pure<F>; }

    template <class T> void comparisons() {
        const std::string t = suffix<T>();
        add("setp.eq" + t, [](T a, T b) { return a == b; });
        add("setp.ne" + t, [](T a, T b) { return a < b || a > b; });
        add("setp.lt" + t, [](T a, T b) { return a < b; });
        add("setp.le" + t, [](T a, T b) { return a <= b; });
        add("setp.gt" + t, [](T a, T b) { return a > b; });
        add("setp.ge" + t, [](T a, T b) { return a >= b; });
        add("mov" + t, [](T a) { return a; });
        add("selp" + t, [](T a, T b, u64 p) { return p ? a : b; });
    }

    template <class T> void integer() {
        using U = std::make_unsigned_t<T>;
        using Wide = std::conditional_t<std::is_signed_v<T>, __int128, unsigned __int128>;
        using Long = std::conditional_t<std::is_signed_v<T>, s64, u64>;
        constexpr u32 bits = 8 * sizeof(T);
        const std::string t = suffix<T>();
        comparisons<T>();
        add("add" + t, [](T a, T b) { return T(a + b); });
        add("sub" + t, [](T a, T b) { return T(a - b); });
        add("neg" + t, [](T a) { return T(-a); });
        add("abs" + t, [](T a) { return T(a < 0 ? -a : a); });
        add("min" + t, [](T a, T b) { return a < b ? a : b; });
        add("max" + t, [](T a, T b) { return a > b ? a : b; });
        add("mul.lo" + t, [](T a, T b) { return T(a * b); });
        add("mul.hi" + t, [](T a, T b) { return T(Wide(a) * b >> bits); });
        add("mul.wide" + t, [](T a, T b) { return Long(a) * b; });
        add("mad.lo" + t, [](T a, T b, T c) { return T(a * b + c); });
        add("mad.wide" + t, [](T a, T b, Long c) { return Long(a) * b + c; });
        add("div" + t, [](T a, T b) { return b ? T(a / b) : throw Fault("a division by zero"); });
        add("rem" + t, [](T a, T b) { return b ? T(a % b) : throw Fault("a division by zero"); });
        add("and" + t, [](T a, T b) { return T(a & b); });
        add("or" + t, [](T a, T b) { return T(a | b); });
        add("xor" + t, [](T a, T b) { return T(a ^ b); });
        add("not" + t, [](T a) { return T(~a); });
        add("shl" + t, [](T a, u32 n) { return T(n < bits ? U(a) << n : 0); });
        add("shr" + t, [](T a, u32 n) { return T(n < bits ? a >> n : a < 0 ? -1 : 0); });
        add("clz" + t, [](T a) { return u32(a ? __builtin_clzll(U(a)) - (64 - bits) : bits); });
    }

    template <class T> void floating() {
        const std::string t = suffix<T>();
        comparisons<T>();
        add("setp.equ" + t, [](T a, T b) { return !(a < b || a > b); });
        add("setp.neu" + t, [](T a, T b) { return a != b; });
        add("setp.ltu" + t, [](T a, T b) { return !(a >= b); });
        add("setp.leu" + t, [](T a, T b) { return !(a > b); });
        add("setp.gtu" + t, [](T a, T b) { return !(a <= b); });
        add("setp.geu" + t, [](T a, T b) { return !(a < b); });
        add("setp.nan" + t, [](T a, T b) { return a != a || b != b; });
        add("setp.num" + t, [](T a, T b) { return a == a && b == b; });
        add("testp.finite" + t, [](T a) { return std::isfinite(a); });
        add("add" + t, [](T a, T b) { return a + b; });
        add("sub" + t, [](T a, T b) { return a - b; });
        add("mul" + t, [](T a, T b) { return a * b; });
        add("div" + t, [](T a, T b) { return a / b; });
        add("fma" + t, [](T a, T b, T c) { return std::fma(a, b, c); });
        add("fma.rm" + t, [](T a, T b, T c) { return fma_rounded(FE_DOWNWARD, a, b, c); });
        add("fma.rp" + t, [](T a, T b, T c) { return fma_rounded(FE_UPWARD, a, b, c); });
        add("fma.rz" + t, [](T a, T b, T c) { return fma_rounded(FE_TOWARDZERO, a, b, c); });
        add("add.rz" + t, [](T a, T b) { return fma_rounded<T>(FE_TOWARDZERO, a, 1, b); });
        add("mul.rz" + t, [](T a, T b) { return fma_rounded<T>(FE_TOWARDZERO, a, b, -0.0); });
        add("neg" + t, [](T a) { return -a; });
        add("abs" + t, [](T a) { return std::fabs(a); });
        add("min" + t, [](T a, T b) { return std::fmin(a, b); });
        add("max" + t, [](T a, T b) { return std::fmax(a, b); });
        add("copysign" + t, [](T a, T b) { return std::copysign(b, a); });
        // The approximate forms are computed exactly, which is within their stated errors.
        add("rcp" + t, [](T a) { return 1 / a; });
        add("sqrt" + t, [](T a) { return std::sqrt(a); });
        add("rsqrt" + t, [](T a) { return 1 / std::sqrt(a); });
        add("ex2" + t, [](T a) { return std::exp2(a); });
        add("lg2" + t, [](T a) { return std::log2(a); });
        add("cvt.sat" + t + t, [](T a) { return a > 1 ? 1 : a > 0 ? a : 0; });
    }

    template <class To, class From> void conversion() {
        const std::string types = suffix<To>() + suffix<From>();
        constexpr auto whole = [](From x) {
            if constexpr (std::is_integral_v<To>) return saturated<To>(x);
            else return To(x);
        };
        using Whole = decltype(whole);
        if constexpr (std::is_integral_v<From> || std::is_floating_point_v<To>)
            add("cvt" + types, [](From a) { return To(a); });
        if constexpr (std::is_floating_point_v<From> && sizeof(To) >= 4) {
            add("cvt.rni" + types, [](From a) { return Whole{}(std::nearbyint(a)); });
            add("cvt.rzi" + types, [](From a) { return Whole{}(std::trunc(a)); });
            add("cvt.rmi" + types, [](From a) { return Whole{}(std::floor(a)); });
            add("cvt.rpi" + types, [](From a) { return Whole{}(std::ceil(a)); });
        }
    }

    template <class F, int terms, int sign> void with_carries(const std::string &name, const std::string &half, F) {
        for (const std::string t : {".u32", ".s32"}) {
            if (terms == 2 && t == ".s32") continue;  // Only a sum is the same for signed numbers.
            (*this)[name + half + ".cc" + t] = carrying<F, terms, false, true, sign>;
            (*this)[name + "c" + half + ".cc" + t] = carrying<F, terms, true, true, sign>;
            (*this)[name + "c" + half + t] = carrying<F, terms, true, false, sign>;
        }
    }

    Table() {
        Types<u16, s16, u32, s32, u64, s64>::each([&](auto x) { integer<decltype(x)>(); });
        Floats::each([&](auto x) { floating<decltype(x)>(); });
        const auto from_all = [&](auto to) {
            const auto from = [&](auto x) { conversion<decltype(to), decltype(x)>(); };
            Integers::each(from), Floats::each(from);
        };
        Integers::each(from_all), Floats::each(from_all);
        Integers::each([&](auto x) {
            using T = decltype(x);
            (*this)["ld" + suffix<T>()] = load<T>, (*this)["st" + suffix<T>()] = store<std::make_unsigned_t<T>>;
        });
        const auto first = [](u32 a, u32) { return a; };
        const auto low = [](u32 a, u32 b) { return a * b; };
        const auto high = [](u32 a, u32 b) { return u32(u64(a) * b >> 32); };
        with_carries<decltype(first), 1, 1>("add", "", first), with_carries<decltype(first), 1, -1>("sub", "", first);
        with_carries<decltype(low), 2, 1>("mad", ".lo", low), with_carries<decltype(high), 2, 1>("mad", ".hi", high);
        add("shf.l.wrap.u32", [](u32 low, u32 high, u32 n) { return u32((u64(high) << 32 | low) << n % 32 >> 32); });
        add("shf.r.wrap.u32", [](u32 low, u32 high, u32 n) { return u32((u64(high) << 32 | low) >> n % 32); });
        add("bfe.u32", [](u32 a, u8 at, u8 n) { return u32(a >> at & ((u64(1) << n) - 1)); });
        add("bfi.u64", [](u64 a, u64 b, u8 at, u8 n) {
            const u64 field = (n < 64 ? (u64(1) << n) - 1 : ~u64(0)) << at;
            return (b & ~field) | (a << at & field);
        });
        add("not.pred", [](u64 a) { return !a; });
        add("pack.u64", [](u32 low, u32 high) { return u64(high) << 32 | low; });
        (*this)["clock"] = [](Machine &m, const Instruction &i, Lanes lanes) {
            assign(m[i.operand[0]], lanes, [&](int) { return m.clock; });
        };
    }
};
