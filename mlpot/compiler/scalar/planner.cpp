// Simplifies a graph, and cuts it into terms and sums. It follows interpreter.cpp.

struct Node { uint8_t code, kind; int operands[3]; double detail; };
enum { FLOAT, INTEGER, FLAG_KIND, NONE = -1 };

static uint64_t mixed(uint64_t hash, uint64_t more) {
    hash = (hash ^ more) * 0x9E3779B97F4A7C15;
    return hash ^ hash >> 29;
}
static uint64_t bits(double x) {
    uint64_t found;
    __builtin_memcpy(&found, &x, sizeof x);
    return found;
}
static bool is_sum(const Node &node) { return node.code == op_add || node.code == op_sub; }

// No rule changes a value, but for the sign of a zero. A value is twice a node's number, plus one if it is
// negated. Keeping signs apart merges the work for x - y with that for y - x, and so halves a full matrix of pairs.
struct Simplifier {
    Node *nodes;
    int *table;  // of nodes by their hash, each plus one
    long mask;
    int count;
    bool *is_finite;  // for any finite inputs, short of an overflow

    int &place_of(const Node &node) {
        const double detail = is_sum(node) ? 0 : node.detail;
        uint64_t hash = mixed(mixed(node.code, bits(detail)), node.operands[2]);
        for (hash = mixed(mixed(hash, node.operands[0]), node.operands[1]);; hash++) {
            int &place = table[hash & mask];
            if (!place) return place;
            const Node &other = nodes[place - 1];
            if (other.code == node.code && other.kind == node.kind && !__builtin_memcmp(other.operands, node.operands, 12)
                && (is_sum(node) || bits(other.detail) == bits(detail)))
                return place;
        }
    }
    bool stays_finite(const Node &node) {
        switch (node.code) {
        case op_input: return true;
        case op_constant: return __builtin_isfinite(node.detail);
        case op_add: case op_sub: case op_mul: return is_finite[node.operands[0]] && is_finite[node.operands[1]];
        case op_neg: case op_sin: case op_cos: return is_finite[node.operands[0]];
        }
        return false;
    }
    int made(const Node &node) {
        int &place = place_of(node);
        if (!place) is_finite[count] = stays_finite(node), nodes[count] = node, place = ++count;
        return 2 * (place - 1);
    }
    // Operands keep the order that they first had, so that like terms stay alike.
    int made_either_way(const Node &node) {
        Node swapped = node;
        swapped.operands[0] = node.operands[1], swapped.operands[1] = node.operands[0];
        const int place = place_of(swapped);
        return place ? 2 * (place - 1) + (node.code == op_sub) : made(node);
    }
    int constant(double value) { return made({op_constant, FLOAT, {NONE, NONE, NONE}, value}); }
    bool is_constant(int value) { return nodes[value / 2].code == op_constant; }
    bool equals(int value, double number) { return is_constant(value) && nodes[value / 2].detail == number; }
    int negated(int value, int sign = 1) { return sign && is_constant(value) ? constant(-nodes[value / 2].detail) : value ^ sign; }
    int node_of(int value) { return value % 2 ? made({op_neg, nodes[value / 2].kind, {value / 2, NONE, NONE}, 0}) / 2 : value / 2; }

    // The operands of `node` are values.
    int simplified(Node node) {
        const int a = node.operands[0], b = node.operands[1], c = node.operands[2];
        auto with = [&](int code, int first, int second = NONE) { return Node{(uint8_t)code, node.kind, {first, second, NONE}, node.detail}; };
        switch (node.code) {
        case op_input: case op_result: return made(node);
        case op_constant: return constant(node.detail);
        case op_to_f: return a;
        case op_neg: return negated(a);
        case op_to_b: return simplified(with(op_ne, a, constant(0)));
        case op_not: return simplified(node.kind == FLAG_KIND ? with(op_eq, a, constant(0)) : with(op_sub, constant(-1), a));
        case op_where: if (is_constant(a) || b == c) return equals(a, 0) ? c : b;
        }
        const bool reads_table = node.code == op_lookup || node.code == op_search_left || node.code == op_search_right;
        if (!reads_table && is_constant(a) && (b == NONE || is_constant(b)) && c == NONE) {
            V x = real(nodes[a / 2].detail), y = b == NONE ? x : real(nodes[b / 2].detail), result;
            if (apply(node.code, (int)node.detail, 1, &result, &x, &y, &y, nullptr)) return constant(result[0]);
        }
        switch (node.code) {
        case op_add:
        case op_sub: {
            const int minus = (b % 2) ^ (node.code == op_sub);
            if (equals(b, 0)) return a;
            if (equals(a, 0)) return negated(b, node.code == op_sub);
            if (a % 2 == minus) return made_either_way(with(op_add, a / 2, b / 2)) ^ minus;
            if (a / 2 == b / 2 && is_finite[a / 2]) return constant(0);
            return made_either_way(minus ? with(op_sub, a / 2, b / 2) : with(op_sub, b / 2, a / 2));
        }
        case op_mul:
            if ((equals(a, 0) || equals(b, 0)) && is_finite[a / 2] && is_finite[b / 2]) return constant(0);
            if (equals(a, 1) || equals(a, -1)) return b ^ equals(a, -1);
            if (equals(b, 1) || equals(b, -1)) return a ^ equals(b, -1);
            return made_either_way(with(op_mul, a / 2, b / 2)) ^ (a % 2) ^ (b % 2);
        case op_div: return equals(b, 1) ? a : made(with(op_div, a / 2, b / 2)) ^ (a % 2) ^ (b % 2);
        case op_fixed_pow: return node.detail == 1 ? a : made(with(node.code, a / 2)) ^ (a & (int)node.detail & 1);
        case op_abs: case op_cos: return made(with(node.code, a / 2));
        case op_round: case op_trunc: case op_sign: case op_sin: case op_reciprocal: return made(with(node.code, a / 2)) ^ (a % 2);
        case op_and:
        case op_or:
            if (node.kind == FLAG_KIND && (is_constant(a) || is_constant(b))) {
                const int known = is_constant(a) ? a : b;
                return equals(known, node.code == op_or) ? known : a + b - known;
            }
        }
        for (int &operand : node.operands)
            if (operand != NONE) operand = node_of(operand);
        return made(node);
    }
};

// Gives the number of nodes in `simple`, at most two for each in `given`, and renumbers the roots.
extern "C" int simplify(const Node *given, int count, Node *simple, int *table, long mask, bool *flags,
                        int *values, int *roots, int root_count) {
    Simplifier simplifier = {simple, table, mask, 0, flags};
    for (int k = 0; k < count; k++) {
        Node node = given[k];
        for (int &operand : node.operands)
            if (operand != NONE) operand = values[operand];
        values[k] = simplifier.simplified(node);
    }
    for (int k = 0; k < root_count; k++) roots[k] = simplifier.node_of(values[roots[k]]);
    return simplifier.count;
}

// A term is a node with all that only it needs. Terms with one signature differ only in constants and in what they read.
struct Part { int node, start, size, depth; uint64_t signature; };  // The signature of a sum is zero.
// A term's members are in order of evaluation, with operands by their place in it. One with none is read or constant.
struct Member { int node; int16_t operands[3], steers; double weight; };
// Zero at first, but for the depths of the results of calls. `owner` and `visitor` are nodes plus one.
struct Note { int depth, uses, summands, owner, size, start, visitor, place; bool steers, is_absorbed, is_long_sum; };

// Shorter sums are left within their terms, in their own order.
enum { LONGEST_SHORT_SUM = 8, LARGEST_TERM = 512 };

struct Cutter {
    const Node *nodes;
    Note *notes;
    Member *members;
    int count;

    int summands(int k) { return notes[k].uses == 1 && notes[k].summands ? notes[k].summands : 1; }

    // Members are taken apart where they stand. An `add` that is the whole of one turn of a loop stays one term.
    void gather_sum(int top) {
        const int start = notes[top].start = count;
        members[count++] = {top, {}, 0, 1};
        notes[top].is_absorbed = notes[top].is_long_sum = true;
        for (int at = start; at < count;) {
            const Member member = members[at];
            const Node &node = nodes[member.node];
            const int a = node.operands[0], b = node.operands[1];
            if (is_sum(node) && notes[member.node].is_absorbed) {
                for (int side = 0; side < 2; side++) {
                    const int own = side ? b : a, size = summands(own);
                    const bool is_reduction = nodes[own].detail != 0;
                    notes[own].is_absorbed = size > 1 && (size > LONGEST_SHORT_SUM || is_reduction || size > summands(side ? a : b));
                    members[side ? count++ : at] = {own, {}, 0, side && node.code == op_sub ? -member.weight : member.weight};
                }
                continue;
            }
            const int factor = node.code != op_mul || notes[member.node].uses > 1 ? NONE
                : nodes[a].code == op_constant ? a : nodes[b].code == op_constant ? b : NONE;
            if (factor != NONE) {
                notes[member.node].is_absorbed = true;
                members[at] = {a + b - factor, {}, 0, member.weight * nodes[factor].detail};
            }
            notes[members[at].node].owner = members[at].node + 1;
            at++;
        }
        notes[top].is_absorbed = false, notes[top].size = count - start, notes[top].owner = top + 1;
    }

    int visit(int k, Part &term) {
        const Node &node = nodes[k];
        Note &note = notes[k];
        // Each use of a constant is a member, or terms would differ by which of their constants are equal.
        if (note.visitor == term.node + 1 && node.code != op_constant) return note.place;
        Member member = {k, {NONE, NONE, NONE}, 0, 0};
        uint64_t hash = node.code == op_constant ? 1 : 2 + (node.kind == FLOAT);
        if (node.operands[0] != NONE && note.owner == term.node + 1) {
            member.steers = note.steers && (node.code == op_log || node.code == op_pow);
            hash = mixed(mixed(hash, node.code << 8 | node.kind << 1 | member.steers), is_sum(node) ? 0 : bits(node.detail));
            for (int j = 0; j < 3 && node.operands[j] != NONE; j++)
                hash = mixed(hash, member.operands[j] = visit(node.operands[j], term));
        } else if (note.depth >= term.depth) term.depth = note.depth + 1;
        term.signature = mixed(term.signature, hash);
        members[count++] = member;
        note.visitor = term.node + 1;
        return note.place = term.size++;
    }
};

// Gives the number of parts. There are at most four members for each node.
extern "C" int cut(const Node *nodes, int count, const int *roots, int root_count, Note *notes, Member *members, Part *parts) {
    Cutter cutter = {nodes, notes, members, 0};
    for (int k = 0; k < root_count; k++) notes[roots[k]].uses = 2, notes[roots[k]].owner = roots[k] + 1;
    for (int k = count; k--;)
        for (int operand : nodes[k].operands)
            if (notes[k].uses && operand != NONE) {
                notes[operand].uses++;
                notes[operand].steers |= notes[k].steers || nodes[k].kind != FLOAT || STEPWISE(nodes[k].code);
            }
    for (int k = 0; k < count; k++)
        if (notes[k].uses && is_sum(nodes[k]))
            notes[k].summands = cutter.summands(nodes[k].operands[0]) + cutter.summands(nodes[k].operands[1]);
    for (int k = count; k--;) {
        Note &note = notes[k];
        if (!note.uses || note.is_absorbed || nodes[k].operands[0] == NONE) continue;
        if (note.summands > LONGEST_SHORT_SUM) {
            cutter.gather_sum(k);
            continue;
        }
        if (notes[note.owner - 1].size++ >= LARGEST_TERM) note.owner = k + 1;
        for (int operand : nodes[k].operands)
            if (operand != NONE) {
                int &owner = notes[operand].owner;
                owner = !owner || owner == note.owner ? note.owner : operand + 1;
            }
    }
    int part_count = 0;
    for (int k = 0; k < count; k++) {
        Note &note = notes[k];
        if (note.owner != k + 1 || nodes[k].operands[0] == NONE) continue;
        Part &part = parts[part_count++];
        if (note.is_long_sum) {
            part = {k, note.start, note.size, 1, 0};
            for (int at = part.start; at < part.start + part.size; at++)
                if (notes[members[at].node].depth >= part.depth) part.depth = notes[members[at].node].depth + 1;
        } else {
            part = {k, cutter.count, 0, 1, 0};
            cutter.visit(k, part);
            part.signature |= 1;
        }
        note.depth = part.depth;
    }
    return part_count;
}
