#!/bin/sh
# Runs a command with a real Redis or Valkey server in REDIS_SERVER. If there is none,
# this installs one from apt, Homebrew or conda. No system service is started, and
# only Homebrew writes outside .tools/.
set -eu

tools=$(cd "$(dirname "$0")/.." && pwd)/.tools

has_command() { command -v "$1" >/dev/null 2>&1; }
log_message() { echo "$*" >&2; }

# Unpacks the packages, and the libraries they lack here, without installing
# them: that needs no root and cannot start the service.
install_from_apt() (
	has_command apt-get && has_command dpkg-deb || exit 1
	log_message "No redis-server on PATH: unpacking it from apt into $tools/apt"
	rm -rf "$tools/apt"
	mkdir -p "$tools/apt/lists/partial" "$tools/apt/bin" && cd "$tools/apt" || exit 1
	apt_get() {
		apt-get -qq -o Dir::State::Lists="$PWD/lists" -o Dir::Cache="$PWD" -o Debug::NoLocking=true \
			-o APT::Sandbox::User="$(id -un)" "$@"
	}
	apt_get update || exit 1
	missing=$(apt_get --simulate --no-install-recommends install redis-tools | awk '$1 == "Inst" { print $2 }')
	# shellcheck disable=SC2086 # one word for each package
	apt_get download redis-server redis-tools $missing || exit 1
	for package in ./*.deb; do
		dpkg-deb --extract "$package" root || exit 1
	done
	rm -rf lists archives ./*.deb ./*.bin
	for program in redis-server redis-cli redis-benchmark; do
		cat >"bin/$program" <<-'WRAPPER'
			#!/bin/sh
			root=$(dirname "$0")/../root
			for directory in "$root"/usr/lib/*/ "$root"/lib/*/; do
			  LD_LIBRARY_PATH=$directory${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
			done
			export LD_LIBRARY_PATH
			exec "$root/usr/bin/$(basename "$0")" "$@"
		WRAPPER
		chmod +x "bin/$program"
	done
)

install_from_homebrew() {
	has_command brew || return 1
	log_message "No redis-server on PATH: installing it with Homebrew"
	brew install redis >&2
}

install_from_conda() {
	for conda in micromamba mamba conda; do
		if has_command "$conda"; then
			log_message "No redis-server on PATH: installing it from conda-forge into $tools/conda"
			"$conda" create --quiet --yes --prefix "$tools/conda" --override-channels --channel conda-forge redis-server >&2
			return
		fi
	done
	return 1
}

# Sets REDIS_SERVER to the first server of version 7 or later.
find_server() {
	for server in redis-server valkey-server "$tools/apt/bin/redis-server" "$tools/conda/bin/redis-server"; do
		if "$server" --version 2>/dev/null | grep -Eq ' v=([7-9]|[1-9][0-9])\.'; then
			REDIS_SERVER=$(command -v "$server")
			export REDIS_SERVER
			return
		fi
	done
	return 1
}

if [ -z "${REDIS_SERVER:-}" ] && ! find_server; then
	{ install_from_apt && find_server; } || { install_from_homebrew && find_server; } || { install_from_conda && find_server; } || {
		log_message "Could not get Redis 7 or later from apt, Homebrew or conda."
		log_message "Install redis-server or valkey-server, or set REDIS_SERVER to its path."
		exit 1
	}
fi
exec "$@"
