-- The part of slot_check.lua for a command whose keys follow their count, which is at index.
local function check_counted(index, step)
  local last = index + (tostring(call[index]):match'^%s*%+?(%d+)' or 0) * step
  if last <= #call then check_keys(index + 1, last, step) end
end
