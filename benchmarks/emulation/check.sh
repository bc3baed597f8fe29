#!/bin/sh
# Checks the Arm kernels on x86-64, under qemu. They must give the same bits as the generic kernels,
# which the tests cover, when those fuse their multiply-adds as Arm does.
# On Debian it needs: gcc-aarch64-linux-gnu clang qemu-user
set -eu
here=$(cd "$(dirname "$0")" && pwd)
sources=$here/../../src/baton/kernels/cpu/csrc
work=$(mktemp -d)
trap 'rm -r "$work"' EXIT
cd "$work"

build() { # SET FILE COMPILER...
    ops=$1_ops file=$2
    shift 2
    "$@" -std=gnu11 -O3 -ffp-contract=off -static -pthread -I"$sources" -DKERNELS="$ops" \
        "$here/digests.c" "$file" "$sources/pool.c" "$sources/board.c" -lm -o digests
}

fused='for (int i = 0; i < LANES; i++) c[i] = fmaf(a[i], b[i], c[i]); return c;'
sed "s/return a \* b + c;/$fused/" "$sources/isa_generic.c" > fused.c
build generic fused.c gcc -mfma
./digests > expected
for compiler in aarch64-linux-gnu-gcc "clang --target=aarch64-linux-gnu"; do
    for set in neon neondot; do
        build $set "$sources/isa_$set.c" $compiler
        qemu-aarch64 -cpu max ./digests > found
        diff expected found
        echo "$set, built with $compiler: all $(wc -l < found) digests are equal."
    done
done
