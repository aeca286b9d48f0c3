// Package sentinel answers as a Sentinel whose only master is the proxy itself, on the proxy's own listeners. It does no
// I/O, and no reply depends on the cluster, so clients need neither credentials nor a running node.
package sentinel

import (
	"crypto/rand"
	"crypto/sha256"
	"crypto/subtle"
	"encoding/hex"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/slotwise/slotwise/config"
	"github.com/slotwise/slotwise/internal/resp"
	"github.com/slotwise/slotwise/slots"
)

// reportedVersion is the oldest server version that Slotwise supports. The cluster's version is not disclosed without authentication.
const reportedVersion = "7.0.0"

// Service has the settings of the Sentinel. It is immutable, so all workers share it.
type Service struct {
	settings config.Sentinel
	runID    string
}

// NewService returns nil if settings name no master.
func NewService(settings config.Sentinel) *Service {
	if len(settings.Masters) == 0 {
		return nil
	}
	var id [20]byte
	rand.Read(id[:])
	settings.Masters = slices.Compact(slices.Sorted(slices.Values(settings.Masters)))
	return &Service{settings: settings, runID: hex.EncodeToString(id[:])}
}

// isPassword reports whether password is the value of --sentinel-password.
func (s *Service) isPassword(password []byte) bool {
	actual, expected := sha256.Sum256(password), sha256.Sum256([]byte(s.settings.Password))
	return s.settings.Password != "" && subtle.ConstantTimeCompare(actual[:], expected[:]) == 1
}

func (s *Service) hasMaster(name []byte) bool {
	return slices.Contains(s.settings.Masters, string(name))
}

// getAddress returns the master's address for a client that has connected to localAddress, or an error reply.
func (s *Service) getAddress(localAddress string) (host, port string, errorReply []byte) {
	if s.settings.Announce != "" {
		localAddress = string(s.settings.Announce)
	} else if _, err := netip.ParseAddrPort(localAddress); err != nil {
		return "", "", resp.Error("ERR a Sentinel cannot name a Unix socket as the master's address; connect over TCP, or set the proxy's --sentinel-announce")
	}
	host, port, _ = net.SplitHostPort(localAddress)
	return host, port, nil
}

// subcommand is one subcommand of SENTINEL.
type subcommand struct {
	// arity is as in commands.Command.
	arity int
	// requiresMaster: the third argument must name a master.
	requiresMaster bool
	serve          func(*Service, *Request) []byte
}

// subcommands has the subcommands of Redis, and Valkey's aliases.
var subcommands = map[string]subcommand{
	"get-master-addr-by-name":  {3, false, (*Service).formatAddress},
	"get-primary-addr-by-name": {3, false, (*Service).formatAddress},
	"masters":                  {2, false, (*Service).formatMasters},
	"primaries":                {2, false, (*Service).formatMasters},
	"master":                   {3, true, (*Service).formatNamedMaster},
	"primary":                  {3, true, (*Service).formatNamedMaster},
	"is-master-down-by-addr":   {6, false, (*Service).formatDownState},
	"is-primary-down-by-addr":  {6, false, (*Service).formatDownState},
	"info-cache":               {-3, false, (*Service).formatInfoCache},
	"reset":                    {3, false, (*Service).countMatchingMasters},
	"myid":                     {2, false, func(s *Service, _ *Request) []byte { return resp.Bulk(s.runID) }},
	"help":                     {2, false, newConstantReply(formatHelp())},
	"replicas":                 {3, true, newConstantReply(resp.Array())},
	"slaves":                   {3, true, newConstantReply(resp.Array())},
	"sentinels":                {3, true, newConstantReply(resp.Array())},
	"pending-scripts":          {2, false, newConstantReply(resp.Array())},
	"ckquorum":                 {3, true, newConstantReply([]byte("+OK 1 usable Sentinels. Quorum and failover authorization can be reached\r\n"))},
	"failover":                 {3, true, newConstantReply(resp.Error("NOGOODSLAVE No suitable replica to promote"))},
	"monitor":                  {6, false, (*Service).refuseConfiguration},
	"remove":                   {3, true, (*Service).refuseConfiguration},
	"set":                      {-5, true, (*Service).refuseConfiguration},
	"config":                   {-3, false, (*Service).refuseConfiguration},
	"flushconfig":              {2, false, (*Service).refuseConfiguration},
	"debug":                    {-2, false, (*Service).refuseConfiguration},
	"simulate-failure":         {-3, false, (*Service).refuseConfiguration},
}

func newConstantReply(reply []byte) func(*Service, *Request) []byte {
	return func(*Service, *Request) []byte { return reply }
}

// serveCommand returns the reply to a SENTINEL command.
func (s *Service) serveCommand(r *Request) []byte {
	if len(r.Args) < 2 {
		return resp.Error("ERR wrong number of arguments for 'sentinel' command")
	}
	name := strings.ToLower(string(r.Args[1][:min(len(r.Args[1]), 128)]))
	switch command, isKnown := subcommands[name]; {
	case !isKnown:
		return resp.Errorf("ERR unknown subcommand '%.128s'. Try SENTINEL HELP.", r.Args[1])
	case command.arity > 0 && len(r.Args) != command.arity || len(r.Args) < -command.arity:
		return resp.Errorf("ERR wrong number of arguments for 'sentinel|%s' command", name)
	case command.requiresMaster && !s.hasMaster(r.Args[2]):
		return resp.Error("ERR No such master with that name")
	default:
		return command.serve(s, r)
	}
}

func (s *Service) formatAddress(r *Request) []byte {
	if !s.hasMaster(r.Args[2]) {
		return r.Protocol.NullArray()
	}
	host, port, errorReply := s.getAddress(r.LocalAddress)
	if errorReply != nil {
		return errorReply
	}
	return resp.Command(host, port)
}

func (s *Service) formatMasters(r *Request) []byte {
	var masters [][]byte
	for _, name := range s.settings.Masters {
		master := s.formatMaster(r, name)
		if resp.IsError(master) {
			return master
		}
		masters = append(masters, master)
	}
	return resp.Array(masters...)
}

func (s *Service) formatNamedMaster(r *Request) []byte { return s.formatMaster(r, string(r.Args[2])) }

// formatMaster returns the state of a healthy master that has just been polled, with a Sentinel's default settings.
func (s *Service) formatMaster(r *Request, name string) []byte {
	host, port, errorReply := s.getAddress(r.LocalAddress)
	if errorReply != nil {
		return errorReply
	}
	fields := []string{
		"name", name, "ip", host, "port", port, "runid", s.runID, "flags", "master",
		"link-pending-commands", "0", "link-refcount", "1", "last-ping-sent", "0", "last-ok-ping-reply", "0", "last-ping-reply", "0",
		"down-after-milliseconds", "30000", "info-refresh", "0",
		"role-reported", "master", "role-reported-time", strconv.FormatInt(r.Uptime.Milliseconds(), 10),
		"config-epoch", "0", "num-slaves", "0", "num-other-sentinels", "0", "quorum", "1", "failover-timeout", "180000", "parallel-syncs", "1",
	}
	reply := r.Protocol.AppendMap(nil, len(fields)/2)
	for _, field := range fields {
		reply = resp.AppendBulk(reply, []byte(field))
	}
	return reply
}

// formatDownState reports that the master is up, and casts no vote.
func (*Service) formatDownState(r *Request) []byte {
	for _, arg := range r.Args[3:5] {
		if _, isValid := resp.ParseInt(arg); !isValid {
			return resp.Error(resp.NotIntegerText)
		}
	}
	return resp.Array(resp.Integer(0), resp.Bulk("*"), resp.Integer(0))
}

// formatInfoCache reports that no INFO is cached, since INFO describes the cluster.
func (s *Service) formatInfoCache(r *Request) []byte {
	var elements [][]byte
	for _, name := range s.settings.Masters {
		if slices.ContainsFunc(r.Args[2:], func(arg []byte) bool { return string(arg) == name }) {
			elements = append(elements, resp.Bulk(name), resp.Array(resp.Array(resp.Integer(0), r.Protocol.Null())))
		}
	}
	return resp.Array(elements...)
}

// countMatchingMasters serves SENTINEL RESET, which has no state to reset.
func (s *Service) countMatchingMasters(r *Request) []byte {
	var matchCount int64
	for _, name := range s.settings.Masters {
		if slots.Glob(r.Args[2], []byte(name)) {
			matchCount++
		}
	}
	return resp.Integer(matchCount)
}

func (*Service) refuseConfiguration(r *Request) []byte {
	return resp.Errorf("ERR 'sentinel|%s' is not supported by Slotwise: its Sentinel is configured by the proxy's --sentinel-* settings", strings.ToLower(string(r.Args[1])))
}

func formatHelp() []byte {
	var lines [][]byte
	for line := range strings.Lines(`SENTINEL <subcommand> [<arg> [value] [opt] ...]. Subcommands are:
GET-MASTER-ADDR-BY-NAME <master-name>
    Return the address of this proxy.
MASTER <master-name>
MASTERS
    Describe this proxy under one or all of its names.
REPLICAS <master-name>
SENTINELS <master-name>
    Return an empty list.
CKQUORUM <master-name>
    Check that the name is known.
MYID
    Return the ID of this process.`) {
		lines = append(lines, []byte("+"+strings.TrimSuffix(line, "\n")+"\r\n"))
	}
	return resp.Array(lines...)
}

func (s *Service) formatRole() []byte {
	return resp.Array(resp.Bulk("sentinel"), resp.Command(s.settings.Masters...))
}

// formatInfo returns those of a Sentinel's sections "Server" and "Sentinel" that the INFO command r selects.
func (s *Service) formatInfo(r *Request) []byte {
	isSelected := func(section string) bool {
		return len(r.Args) == 1 || slices.ContainsFunc(r.Args[1:], func(arg []byte) bool {
			return slices.ContainsFunc([]string{section, "default", "all", "everything"}, func(name string) bool { return resp.IsKeyword(arg, name) })
		})
	}
	var sections []string
	if isSelected("server") {
		sections = append(sections, fmt.Sprintf("# Server\r\nredis_version:%s\r\nredis_mode:sentinel\r\nrun_id:%s\r\n", reportedVersion, s.runID))
	}
	if isSelected("sentinel") {
		host, port, errorReply := s.getAddress(r.LocalAddress)
		if errorReply != nil {
			return errorReply
		}
		text := fmt.Appendf(nil, "# Sentinel\r\nsentinel_masters:%d\r\nsentinel_tilt:0\r\nsentinel_tilt_since_seconds:-1\r\n"+
			"sentinel_running_scripts:0\r\nsentinel_scripts_queue_length:0\r\nsentinel_simulate_failure_flags:0\r\n", len(s.settings.Masters))
		for index, name := range s.settings.Masters {
			text = fmt.Appendf(text, "master%d:name=%s,status=ok,address=%s:%s,slaves=0,sentinels=1\r\n", index, name, host, port)
		}
		sections = append(sections, string(text))
	}
	return resp.Bulk(strings.Join(sections, "\r\n"))
}
