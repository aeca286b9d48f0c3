//go:build !linux

package netloop

import "fmt"

func newEpollDriver() (driver, error) {
	return nil, fmt.Errorf("the %s driver needs Linux: use %s", Epoll, Portable)
}
