#!/bin/sh
# Installs the libraries that these tests run. It needs Debian 12 with Node.js 26
# and npm, and root or sudo if a Debian package is missing. Node modules go into
# .tools/apps. No service is started.
set -eu

script_directory=$(cd "$(dirname "$0")" && pwd)
modules=$script_directory/../../.tools/apps
packages='python3-redis python3-rq ruby-sidekiq'

for program in node npm apt-get; do
	if ! command -v "$program" >/dev/null; then
		echo "$program is not on PATH: the application tests need Debian 12 with Node.js 26 and npm" >&2
		exit 1
	fi
done

run_as_root() {
	if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

for package in $packages; do
	if [ "$(dpkg-query --show --showformat '${db:Status-Status}' "$package" 2>/dev/null)" != installed ]; then
		run_as_root apt-get -qq update
		# Recommended packages would bring in the redis-server service.
		# shellcheck disable=SC2086 # one word for each package
		run_as_root env DEBIAN_FRONTEND=noninteractive apt-get -qq install --yes --no-install-recommends $packages
		break
	fi
done

mkdir -p "$modules"
cp "$script_directory/package.json" "$script_directory/package-lock.json" "$modules"
cd "$modules"
npm ci --engine-strict --prefer-offline --ignore-scripts --no-audit --no-fund
