#!/bin/sh
# Numba reads its cache only from a folder that it can write to, so the image's compiled code is copied to one.
# Containers of a pod share that folder and start together, hence the rename.
if [ ! -d "$NUMBA_CACHE_DIR" ] && copy=$(mktemp -d "$NUMBA_CACHE_DIR.XXXXXX"); then
    cp -R "$(dirname "$0")/compiled/." "$copy" && mv -T "$copy" "$NUMBA_CACHE_DIR" 2>/dev/null
    rm -rf "$copy"
fi
exec fabricscope "$@"
