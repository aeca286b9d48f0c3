-- Redefines send of map_keys.lua, so that the stored names are checked.
local function send(call) return redis.pcall(check_slots(unpack(call, 1, call.n))) end
