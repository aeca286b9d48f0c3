-- Raises text as the script's error. The table ignores writes, so the server cannot append a script name and
-- line. catch_call.lua recognizes the error by last_refusal.
local function refuse(text)
  last_refusal = text
  error(setmetatable({err = text}, {__newindex = {}}))
end
